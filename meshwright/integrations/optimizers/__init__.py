"""Keeps the state of those optimizers split that do not make it like their parameters."""
