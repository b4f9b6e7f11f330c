"""`meshwright selftest`: compares the library with one device on the user's own ranks, and times it beside torch.

A check is a generator that all ranks run, and that yields `Comparison`s. To add one, list it in the `checks()` of the
module for its subject. Rank 0 names each check on stderr as it starts, so a hang shows where it is.
"""
