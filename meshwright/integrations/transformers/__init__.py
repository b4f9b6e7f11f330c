"""Makes transformers' models work under the wrappers. Its one public name, `on_mesh`, does so for its trainers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshwright.integrations.trainer.api import on_mesh

__all__ = ["on_mesh"]


def __getattr__(name: str) -> Any:
    """The wrappers import this package, and `on_mesh` imports them, so it is looked up only when asked for."""
    if name != "on_mesh":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from meshwright.integrations.trainer.api import on_mesh

    return on_mesh
