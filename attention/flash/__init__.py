"""flash-attn's functions, on any device and on DistTensors."""
