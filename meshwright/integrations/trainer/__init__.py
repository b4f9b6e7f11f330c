"""Runs transformers' `Trainer` and its subclasses on a mesh.

Every rank runs the trainer as the only process, on whole batches whose tensors are DistTensors. So whatever loss or
metric a subclass computes is that of one process. Only loading, saving and the model know that there are more.
"""
