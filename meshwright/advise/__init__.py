"""Choosing a mesh, by running the real program on shapes alone."""
