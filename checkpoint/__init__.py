"""Checkpoints are regions on disk. `manifest.py` holds the format; start with `save.py` and `load.py`."""
