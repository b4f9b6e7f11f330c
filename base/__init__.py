"""Holds what every layer may use: errors, limits, text for the terminal, and the private names of torch."""
