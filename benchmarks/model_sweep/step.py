"""One training step of a model, with the arithmetic that its forward does on this rank."""

from contextlib import nullcontext
from math import prod
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

TOLERANCE = 1e-3
"""The relative error that float32 is allowed, in the norm of each tensor."""


class MatrixProducts(TorchDispatchMode):
    """Counts the FLOPs of matrix products, convolutions and attention on plain tensors, such as a rank's shards."""

    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ == "FakeTensor" for kind in types):  # DTensor works out shapes with these.
            return op(*args, **(kwargs or {}))
        if any(kind is not torch.Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented  # The subclass comes back with its shards.
        out, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if not args or not isinstance(args[0], torch.Tensor) or args[0].is_meta:
            return out
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            self.flops += 2 * prod(args[0].shape[:3]) * args[1].shape[2] * (args[0].shape[3] + args[2].shape[3])
        elif "grouped_mm" in name:
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif op.overloadpacket in flop_registry:
            self.flops += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=out)
        return out


class Step(NamedTuple):
    tensors: dict
    """The loss, the logits and every gradient, whole."""
    flops: int


def run_step(model, batch, whole=lambda x: x, *, counts=True):
    """Run forward and backward. While it counts, compiled units run eagerly."""
    counted = MatrixProducts()
    with counted if counts else nullcontext():
        out = model(**batch)
    logits = out["logits"] if "logits" in out else next(x for x in out.values() if torch.is_tensor(x) and x.ndim)
    loss = out["loss"] if out.get("loss") is not None else logits.sin().mean()
    loss.backward()
    tensors = {"loss": loss, "logits": logits} | {n: x.grad for n, x in model.named_parameters() if x.grad is not None}
    return Step(
        {name: whole(x.detach()).double().nan_to_num(1e6, 1e6, -1e6) for name, x in tensors.items()}, counted.flops
    )


def difference(found, expected):
    """Return the words for the tensor that differs most, or None if all are equal within `TOLERANCE`."""
    # A gradient that is zero but for rounding is measured against the others.
    floor = max(x.norm() for name, x in expected.items() if name not in ("loss", "logits")) / 1000
    errors = {
        name: float(
            (found.get(name, 0) - expected.get(name, 0)).norm() / expected.get(name, floor).norm().maximum(floor)
        )
        for name in expected | found
    }
    name = max(errors, key=errors.get)
    return None if errors[name] <= TOLERANCE else f"{name} differs by {errors[name]:.2g}"
