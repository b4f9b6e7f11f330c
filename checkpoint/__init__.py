"""Saves and loads sharded state on any mesh. Start with `save.py` and `load.py`; `format.py` holds the format."""
