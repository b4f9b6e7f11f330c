"""Chooses a mesh by dry runs: the real program runs as one rank, on fake tensors and a fake back end."""
