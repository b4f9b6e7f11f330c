"""Describes which keys a query sees, in memory that is linear in the length of the sequence."""
