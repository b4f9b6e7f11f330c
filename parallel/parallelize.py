"""One model and one batch, spread over a mesh by the names of its axes."""

import inspect
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from meshwright.parallel.agreement import digest, require_same
from meshwright.parallel.shard import check_arguments, shard_model
from meshwright.placement.errors import LayoutError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.tensor import torch_private
from meshwright.tensor.convert import distribute
from meshwright.tensor.dist_tensor import DistTensor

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
    model.register_forward_pre_hook(_SplitInput(layout), with_kwargs=True)
    return model


@dataclass(eq=False)
class _SplitInput:
    """Lays out a model's main input; operators carry that layout through the rest.

    The other inputs stay plain, so shifting labels or building positions needs no messages.
    """

    layout: Layout
    compared: bool = False

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # transformers lists attention_mask before inputs_embeds, so its main inputs are looked for by name.
        preferred = [getattr(model, "main_input_name", ""), "inputs_embeds"]
        order = [*preferred, *inspect.signature(model.forward).parameters, *kwargs]
        leaves, structure = torch_private.flatten((args, {name: kwargs[name] for name in order if name in kwargs}))
        tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        if not self.compared:
            require_same(
                digest(x for x in tensors.values() if not isinstance(x, DistTensor)),
                self.layout.mesh,
                "the batch",
                "Under parallelize every rank passes the same, whole batch. For a batch per rank, use fully_shard.",
            )
            self.compared = True
        main = next((i for i, x in tensors.items() if x.ndim), None)
        if main is not None and not isinstance(leaves[main], DistTensor):
            if leaves[main].ndim < 2 and "cp" in self.layout.split_axes:
                raise LayoutError(f"cp splits dim 1 of the main input, but that has shape {tuple(leaves[main].shape)}.")
            leaves[main] = distribute(leaves[main], self.layout)
        return torch_private.unflatten(leaves, structure)
