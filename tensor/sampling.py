"""Random numbers that do not depend on the layout.

An operator draws one key from torch's generator, so it follows `torch.manual_seed` and replays under activation
checkpointing. An element's bits are then SplitMix64's output for that key at the element's global flat index, which
any rank can compute for its own region alone.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshwright.base.torch_compat import Operator
from meshwright.comm.p2p import post
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.region import Region, extent, select, volume
from meshwright.tensor.call import Kernel, argument, tensors_in
from meshwright.tensor.spans import indices

_BLOCK = 2**16
"""Elements that a CPU makes at a time. Their 64-bit temporaries stay in its cache; accelerators take 256 times more."""

_GAMMA, _FIRST, _SECOND = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def next_key(generator: torch.Generator | None) -> torch.Tensor:
    return torch.empty(1, dtype=torch.int64, device=generator.device if generator else "cpu").random_(
        generator=generator
    )


def draw_key(layout: Layout, generator: torch.Generator | None) -> int:
    """The next key. Replicas take that of the first among them, so they agree even if their seeds do not."""
    key, here = next_key(generator), communicator()
    if here.rank in layout.mesh:
        first, *others = layout.mesh.group(layout.replicated_axes, here.rank)
        key = key.to(here.device) if others else key
        sends, receives = ([(peer, key) for peer in others], []) if here.rank == first else ([], [(first, key)])
        post(sends, receives, ("sharing a random key",))()
    return int(key)


def fill(piece: torch.Tensor, region: Region, shape: Shape, key: int, draw: Callable[[torch.Tensor], Any]) -> None:
    """Set each element of a rank's piece to `draw` of its 64 random bits."""
    if not communicator().has_values:
        return
    for part, out in _blocks(region, piece, _BLOCK if piece.is_cpu else 256 * _BLOCK):
        index = torch.zeros((), dtype=torch.int64, device=piece.device)
        for span, size in zip(part, shape, strict=True):
            index = index.unsqueeze(-1) * size + indices(span, piece.device)
        out.copy_(draw(mixed(index.add_(1).mul_(_GAMMA).add_(key))))


def mixed(state: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output function. torch's shift keeps the sign, so the bits that it brings in are cleared."""
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        state = (state >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(state)
        state = state if factor == 1 else state.mul_(factor)
    return state


def uniform(bits: torch.Tensor) -> torch.Tensor:
    """float64 values strictly between 0 and 1."""
    return (bits >> 12).double().add_(2**51 + 0.5).mul_(2.0**-52)


def seeded_kernel(op: Operator, replicated: Layout) -> Kernel:
    """A random operator with no rule: each rank draws all of the result from torch's generator, seeded alike."""

    def kernel(args: list[Any], kwargs: dict[str, Any], _: int) -> Any:
        generator, device = argument(op, args, kwargs, "generator"), next(tensors_in([*args, *kwargs.values()])).device
        key, module = draw_key(replicated, generator), torch.get_device_module(device)
        generator = generator or (torch.default_generator if device.type == "cpu" else None)
        generator = generator or module.default_generators[device.index]
        state = generator.get_state()
        try:
            generator.manual_seed(key)
            return op(*args, **kwargs)
        finally:
            generator.set_state(state)

    return kernel


def _blocks(region: Region, piece: torch.Tensor, most: int) -> Iterator[tuple[Region, torch.Tensor]]:
    size = volume(region)
    if size <= most:
        yield from [(region, piece)] if size else ()
        return
    dim, count = next((dim, count) for dim, count in enumerate(extent(region)) if count > 1)
    step = max(1, most // (size // count))
    for start in range(0, count, step):
        rows = range(start, min(start + step, count))
        part = (*region[:dim], select(region[dim], (rows,)), *region[dim + 1 :])
        yield from _blocks(part, piece.narrow(dim, start, len(rows)), most)
