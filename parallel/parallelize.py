"""One model and one batch, spread over a mesh by the names of its axes."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from meshwright.parallel.agreement import digest, require_same
from meshwright.parallel.containers import substituted, tensor_paths
from meshwright.parallel.shard import check_arguments, shard_model
from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.tensor.convert import distribute
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.torch_private import keep_from_compiler

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, mesh: Mesh) -> Model:
    """Spread a model over a mesh, in place. Every rank passes the whole batch, and gets the one-device result.

    dp    splits the batch
    fsdp  splits the batch and the parameters
    cp    splits the sequence (dim 1 of the main input) and the parameters; attention runs as a ring

    All ranks start from the first rank's weights, buffers and random state. Parameters, gradients and outputs
    are DistTensors.
    """
    check_arguments("parallelize", model, mesh)
    for axis, size in zip(mesh.axes, mesh.shape, strict=True):
        if axis in ("tp", "ep") and size > 1:
            raise UnsupportedError(f'parallelize does not support the mesh axis "{axis}"; use dp, fsdp and cp.')
        if axis not in ("dp", "fsdp", "cp", "tp", "ep"):
            raise LayoutError(f'parallelize reads mesh axes by name, and does not know "{axis}"; use dp, fsdp and cp.')
    active = [axis for axis in mesh.axes if mesh.count([axis]) > 1]
    shard_model(model, mesh, [axis for axis in active if axis != "dp"], per_rank=False)
    batch = "*".join(axis for axis in active if axis != "cp") or "_"
    layout = Layout(mesh, f"{batch}, zigzag(cp)" if "cp" in active else batch)
    # transformers lists attention_mask before inputs_embeds, so its main inputs are looked for by name.
    names = [getattr(model, "main_input_name", ""), "inputs_embeds", *inspect.signature(model.forward).parameters]
    model.forward = _SplitInput(model.forward, layout, names)
    return model


@dataclass(eq=False)
class _SplitInput:
    """Stands in for a model's forward, to lay out its main input; operators carry that layout through the rest.

    The other inputs stay plain, so shifting labels or building positions needs no messages.
    """

    forward: Callable[..., Any]
    layout: Layout
    names: list[str]
    """Keyword arguments, in the order in which they are searched for the main input."""
    compared: bool = False

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = (args, {name: kwargs[name] for name in (*self.names, *kwargs) if name in kwargs})
        if not self.compared:
            batch = digest(x for _, x in tensor_paths(inputs) if not isinstance(x, DistTensor))
            remedy = "Under parallelize every rank passes the same, whole batch. For one per rank, use fully_shard."
            require_same(batch, self.layout.mesh, "the batch", remedy)
            self.compared = True
        path, main = next(((path, x) for path, x in tensor_paths(inputs) if x.ndim), ((), None))
        if main is None:
            raise LayoutError(
                "parallelize finds no tensor to split among the model's arguments. "
                "Pass the batch as a tensor, or inside a dict, list, tuple or dataclass."
            )
        if isinstance(main, DistTensor):
            return self.forward(*args, **kwargs)
        if main.ndim < 2 and "cp" in self.layout.split_axes:
            raise LayoutError(f"cp splits dim 1 of the main input, but that has shape {tuple(main.shape)}.")
        split = distribute(main, self.layout)
        with substituted(inputs, path, split) as (args, kwargs):
            output = self.forward(*args, **kwargs)
        if split._memory.writes:
            main.copy_(split)
        return output


keep_from_compiler(_SplitInput.__call__)
