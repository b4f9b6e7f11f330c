"""A short cut for the elementwise arithmetic of an optimizer that updates one tensor at a time.

Such a step is some ten operators for each parameter, on operands that are all laid out alike, with autograd off. Going
through torch's dispatcher to `dispatch` and back takes several times as long as the arithmetic on a small shard does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from meshwright.base import torch_compat
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.spec import spec_for

_NUMBERS = (float, int)


def _on_shards(method: Callable[..., Tensor], in_place: bool, first: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a method straight on the shards. It declines every call that the pointwise rule would not run that way."""
    if type(first) is not DistTensor or not torch_compat.nothing_records():
        return NotImplemented
    spec = first._spec
    if spec.layout.partials or not spec.is_contiguous or any(type(value) not in _NUMBERS for value in kwargs.values()):
        return NotImplemented
    if in_place and (first._aliases.copied_view or first._local.is_inference()):
        return NotImplemented
    local = []
    for value in args:
        if type(value) is DistTensor and (value._spec is spec or _alike(value, first)):
            local.append(local_of(value))
        elif type(value) in _NUMBERS:
            local.append(value)
        else:
            return NotImplemented
    result = method(local_of(first), *local, **kwargs)
    if not in_place:
        own_batches = spec.own_batches or any(type(value) is DistTensor and value._spec.own_batches for value in args)
        return wrap(
            result, spec if own_batches == spec.own_batches else spec_for(spec.shape, None, spec.layout, own_batches)
        )
    first._aliases.after_write()
    torch_compat.count_write(first)
    return first


def _alike(one: DistTensor, other: DistTensor) -> bool:
    a, b = one._spec, other._spec
    return a.shape == b.shape and a.stride == b.stride and (a.layout is b.layout or a.layout == b.layout)


for _name in ("add", "sub", "mul", "div", "sqrt", "lerp", "addcmul", "addcdiv"):
    for _in_place in (False, True):
        _method = getattr(Tensor, _name + "_" * _in_place)
        torch_function_override(_method)(partial(_on_shards, _method, _in_place))
