"""Which keys a query sees, in forms that are linear in the length of the sequence."""
