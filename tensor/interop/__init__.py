"""DistTensors in torch's own distributed packages: DTensor, DeviceMesh and distributed checkpoints."""
