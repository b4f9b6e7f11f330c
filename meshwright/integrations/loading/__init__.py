"""Gives a trainer the batches of a one-process DataLoader, of which each rank loads only its data share."""

from meshwright.integrations.loading.join import JoinedLoader
from meshwright.integrations.loading.split import split_loader

__all__ = ["JoinedLoader", "split_loader"]
