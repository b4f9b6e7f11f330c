"""Finds the cheapest steps between two layouts. It is pure, so all ranks find the same plan without talking."""
