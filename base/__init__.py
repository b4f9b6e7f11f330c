"""What every layer may use: the private names of torch that the library depends on."""
