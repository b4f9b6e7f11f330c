"""Runs a tiny random model of every type in transformers on each mesh axis, and compares it with one process."""
