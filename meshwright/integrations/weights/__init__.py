"""Reads and writes folders of safetensors, in the format of the library that a model comes from."""
