"""The operators on lists of tensors that optimizers use."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from meshwright.reshard.world import communicator
from meshwright.tensor.call import tensors_in
from meshwright.tensor.dist_tensor import DistTensor, piece_of, record_write, wrap
from meshwright.tensor.registry import handler_for
from meshwright.tensor.torch_private import Operator, arguments

_ELEMENTWISE = re.compile(
    r"aten::(_foreach_(abs|add|addcdiv|addcmul|clamp_max|clamp_min|copy|div|lerp|maximum|minimum|mul|neg|pow"
    r"|reciprocal|sign|sqrt|sub|zero)_?|_fused_(adam|adamw|adagrad|sgd)_)(\.\w+)?(?<!out)"
)


@handler_for(lambda op: bool(_ELEMENTWISE.fullmatch(op.name())))
def _foreach(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run on the pieces if each tensor is laid out like its partners in the other lists."""
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]
    singles = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    if not all(map(_is_scalar, singles)) or not all(_line_up(*row) for row in zip(*lists, strict=True)):
        return NotImplemented

    def local(value: Any) -> Any:
        return list(map(piece_of, value)) if isinstance(value, list) else piece_of(value)

    result = op(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
    for parameter, value in zip(arguments(op), args, strict=False):
        for tensor in tensors_in(value) if parameter.written else ():
            if isinstance(tensor, DistTensor):
                record_write(tensor, op)
    if result is None:
        return None
    return [wrap(out, x._spec) if isinstance(x, DistTensor) else out for x, out in zip(lists[0], result, strict=True)]


def _line_up(first: torch.Tensor, *others: torch.Tensor) -> bool:
    if not isinstance(first, DistTensor):
        return not any(isinstance(other, DistTensor) for other in others)
    shape, layout = first._spec.shape, first._spec.layout
    return not layout.pending and all(
        (isinstance(other, DistTensor) and (other._spec.shape, other._spec.layout) == (shape, layout))
        or _is_scalar(other)
        for other in others
    )


def _is_scalar(x: torch.Tensor) -> bool:
    """Whether this rank holds all of a 0-d tensor."""
    if isinstance(x, DistTensor):
        return not x._spec.shape and not x.layout.pending and communicator().rank in x.layout.mesh
    return x.ndim == 0
