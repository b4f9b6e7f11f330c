"""Describes which global indices each rank holds. Nothing here communicates or imports torch."""
