"""Tensor parallelism: which linear layers are split, how, and where they communicate."""
