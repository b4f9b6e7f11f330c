"""Checks that all ranks pass the same arguments to a model under `parallelize`, which takes plain values for equal."""

from collections import UserList, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.comm.agreement import require_same_on_device
from meshwright.comm.fingerprint import digest
from meshwright.comm.order_check import agree_on_event, recorded_order
from meshwright.comm.recorded_order import OrderEvent
from meshwright.parallel.containers import Path, leaf_paths
from meshwright.tensor.dist_tensor import DistTensor

_REMEDY = (
    "Under parallelize every rank passes the same, whole batch. If each has loaded its own share, pass "
    "mw.join_shares(batch, mesh), and put anything else that differs by rank in it as a tensor with a batch dim."
)
KEY = "<key>"
"""In the words for an argument, this marks the place for the key of the part that differs."""

_MOST_OBJECTS = 4
"""Tensors are looked for this deep in objects inside objects. A KV cache has them at the second level."""

_SCALARS = Number, str, bytes, Enum, range, slice, torch.dtype


def require_same_arguments(name: str, arguments: Mapping[str, Any], ranks: Sequence[int], *, may_wait: bool) -> None:
    """Raise unless all of `ranks` call `name` with the same plain tensors, numbers and strings.

    `arguments` has them by the words for them in an error.
    What the host knows is an event of the recorded order, so it is sent only if it has changed since the last call. The
    values of tensors on an accelerator are compared there, unless the host `may_wait` to read them.
    """
    leaves: dict[str, list[tuple[Path, Any]]] = defaultdict(list)
    for argument, value in arguments.items():
        for path, leaf in _compared(value):
            key = f"[{path[0]!r}]" if path and isinstance(path[0], str) else ""
            leaves[argument.replace(KEY, key)].append((path, leaf))
    values, on_device = {}, {}
    for subject, found in sorted(leaves.items()):
        found.sort(key=lambda pair: repr(pair[0]))
        texts = [_describe(leaf, may_wait) for _, leaf in found]
        paths = [path for path, _ in found]
        is_short = len(texts) == 1 and len(paths[0]) < 2 and len(texts[0]) < 100
        values[subject] = texts[0] if is_short else f"{len(texts)} values with the checksum {digest([paths, texts])}"
        if unread := [leaf for _, leaf in found if _is_unread(leaf, may_wait)]:
            on_device[subject] = unread
    # A rank that evaluates alone has another batch too, but needs another remedy.
    event = OrderEvent(f"calling {name}" + " with gradients off" * (not torch.is_grad_enabled()))
    agree_on_event(recorded_order(frozenset(ranks)), event.with_values(values, _REMEDY))
    if on_device:
        require_same_on_device(on_device, ranks, _REMEDY)


def _compared(value: Any, seen: set[int] | None = None, objects: int = 0) -> Iterator[tuple[Path, Any]]:
    """Yield the plain tensors, numbers and strings in an argument, with their paths.

    An object that is no container, such as a logger, may well know its rank. So inside one, only tensors count.
    """
    seen = set() if seen is None else seen
    for path, leaf in leaf_paths(value):
        if isinstance(leaf, Tensor):
            yield from _dense_parts(path, leaf)
        elif isinstance(leaf, (*_SCALARS, np.ndarray, np.generic, set, frozenset)):
            yield from () if objects else [(path, _plain_value(leaf))]
        elif (
            leaf is not None
            and id(leaf) not in seen
            and objects < _MOST_OBJECTS
            and not (callable(leaf) or isinstance(leaf, ModuleType))
        ):
            seen.add(id(leaf))
            is_sequence = isinstance(leaf, deque | UserList)
            parts = list(leaf) if is_sequence else _attributes(leaf)
            for inner, x in _compared(parts, seen, objects + (not is_sequence)) if parts else ():
                yield (*path, *inner), x


def _attributes(value: object) -> dict[str, Any]:
    slots = [name for base in type(value).__mro__ for name, x in vars(base).items() if type(x) is MemberDescriptorType]
    return {name: getattr(value, name, None) for name in slots if name[:2] != "__"} | getattr(value, "__dict__", {})


def _plain_value(leaf: Any) -> object:
    if isinstance(leaf, np.ndarray | np.generic):
        data = leaf.tolist() if leaf.dtype.hasobject else leaf.tobytes()
        return f"an array with the checksum {digest([leaf.shape, leaf.dtype, data])}"
    return sorted(repr(x) for x in leaf if isinstance(x, _SCALARS)) if isinstance(leaf, set | frozenset) else leaf


def _dense_parts(path: Path, x: Tensor) -> Iterator[tuple[Path, Tensor]]:
    """Yield a plain tensor as strided ones. A DistTensor is one tensor on all ranks, so it yields nothing."""
    if isinstance(x, DistTensor):
        return
    if x.is_nested:
        parts = x.unbind()
    elif x.layout != torch.strided:
        parts = (coalesced := x.detach().to_sparse_coo().coalesce()).indices(), coalesced.values()
    else:
        parts = (x.dequantize() if x.is_quantized else x,)
    yield from ((path + (i,) * (len(parts) > 1), part) for i, part in enumerate(parts))


def _is_unread(leaf: Any, may_wait: bool) -> bool:
    return isinstance(leaf, Tensor) and not (may_wait or leaf.is_cpu or leaf.is_meta)


def _describe(leaf: Any, may_wait: bool) -> str:
    if not isinstance(leaf, Tensor):
        return repr(leaf)
    text = f"a {str(leaf.dtype).removeprefix('torch.')} tensor of shape {tuple(leaf.shape)}"
    return text if leaf.is_meta or _is_unread(leaf, may_wait) else f"{text} with the checksum {digest([leaf])}"
