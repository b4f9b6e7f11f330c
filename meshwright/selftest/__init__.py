"""`meshwright selftest`: compares the library with one device on the user's own ranks, and times it beside torch."""
