"""Runs Lightning's `Trainer` on a mesh: `lightning.Trainer(strategy=MeshStrategy(mesh))`."""

from meshwright.integrations.extras import require_extra

require_extra("lightning", "lightning")

from meshwright.integrations.lightning.strategy import MeshStrategy  # noqa: E402

__all__ = ["MeshStrategy"]
