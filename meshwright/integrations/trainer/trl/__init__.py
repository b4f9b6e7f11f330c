"""What TRL's trainers need on a mesh, beyond what `Trainer` does."""
