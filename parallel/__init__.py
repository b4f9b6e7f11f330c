"""What `parallelize` and `fully_shard` do to a model.

`infer.py` decides it, as a `Strategy`, and `apply.py` carries it out. The subfolders hold one technique each.
"""
