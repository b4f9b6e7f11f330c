"""Cross entropy of a linear layer's outputs, a tile of tokens and classes at a time.

Forward keeps one number for each token, and backward computes each tile again. Over a split vocabulary, ranks exchange
only a few numbers for each token, once for all tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meshwright.base.errors import UnsupportedError
from meshwright.comm.world import communicator
from meshwright.parallel.compute_device import is_accelerator
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE, Partition
from meshwright.tensor.convert import from_local
from meshwright.tensor.dispatch.flops import Product, report_product
from meshwright.tensor.dispatch.torch_function import autocasts
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_all_for
from meshwright.tensor.rules.indexing import local_positions

Transforms = Sequence[Callable[[Tensor], Tensor]]
"""Elementwise functions that follow the linear layer, such as a scale or a softcap."""

CPU_TILE, DEVICE_TILE = (512, 1024), (4096, 8192)
"""The tokens and classes of a tile. A CPU's tile stays in its cache, and a device's is worth its kernels' launches."""


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"fused_loss=True cannot reproduce this model's loss, since {reason}. Leave it off.")


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transforms: Transforms, smoothing: float
) -> Tensor:
    """Return the cross entropy of each row of `hidden`, in float32 or wider. Every target must be a class."""
    tensors, classes = [hidden, weight, targets, *([] if bias is None else [bias])], len(weight)
    options = transforms, 1 - smoothing, smoothing / classes
    mesh = next((x.layout.mesh for x in tensors if isinstance(x, DistTensor)), None)
    if mesh is None:
        places = local_positions(targets, (range(classes),), classes)
        lse, expected = _Tiles.apply(hidden, weight, bias, places, *options)
        return lse - expected

    rows, columns = (x.layout.partitions(2)[0] if isinstance(x, DistTensor) else WHOLE for x in (hidden, weight))
    columns = columns if {*columns.axes}.isdisjoint(rows.axes) else WHOLE
    splits = (rows, len(hidden)), (columns, classes)
    report_product(Product(2 * hidden.numel() * classes, mesh, splits, len(hidden)))
    by_row = Layout.of(mesh, [rows]), [(axis, "sum") for axis in columns.axes]
    by_class = Layout.of(mesh, [columns]), [(axis, "sum") for axis in rows.axes]
    wanted = [by_row, by_class, by_row, by_class][: len(tensors)]
    moved = reshard_all_for("the fused loss", tensors, [layout for layout, _ in wanted])
    shards = [x.to_local(layout.with_partials(sums)) for x, (layout, sums) in zip(moved, wanted, strict=True)]
    places = local_positions(shards[2], columns.span(classes, mesh, communicator().rank), classes)
    lse, expected = _Tiles.apply(shards[0], shards[1], None if bias is None else shards[3], places, *options)
    by_rank = Layout.of(mesh, [rows, Partition.chunks(columns.axes)])
    lse = from_local(lse[:, None], by_rank, (len(hidden), mesh.count(columns.axes))).logsumexp(1)
    return lse - from_local(expected, by_row[0].with_partials(by_row[1]), (len(hidden),))


class _Tiles(torch.autograd.Function):
    """Gives each token's logsumexp over these classes, and their part of the logit that its target expects.

    That is `on_target` times the target's logit, and `on_all` times each logit. A place of -1 is another rank's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        places: Tensor,
        transforms: Transforms,
        on_target: float,
        on_all: float,
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        lse = hidden.new_full((len(hidden),), -torch.inf, dtype=wide)
        expected = torch.zeros_like(lse)
        for columns, tiles in _tiles(hidden, weight):
            for rows in tiles:
                logits = _transformed(_product(hidden, weight, bias, rows, columns), transforms).to(wide)
                index, is_here = _in_tile(places[rows], columns)
                expected[rows].add_(logits.gather(1, index).where(is_here, 0)[:, 0], alpha=on_target)
                if on_all:
                    expected[rows].add_(logits.sum(1), alpha=on_all)
                lse[rows] = torch.logaddexp(lse[rows], logits.logsumexp(1))
        ctx.save_for_backward(hidden, weight, bias, places, lse)
        ctx.options = transforms, on_target, on_all
        return lse, expected

    @staticmethod
    def backward(ctx: Any, grad_lse: Tensor, grad_expected: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise refusal("it is differentiated with create_graph=True")
        (hidden, weight, bias, places, lse), (transforms, on_target, on_all) = ctx.saved_tensors, ctx.options
        # Where all of this rank's classes are masked, -inf less -inf would be NaN.
        needs, lse = ctx.needs_input_grad, lse.clamp(min=torch.finfo(lse.dtype).min)
        grad_hidden = torch.zeros_like(hidden, dtype=lse.dtype) if needs[0] else None
        grad_weight = torch.empty_like(weight) if needs[1] else None
        grad_bias = torch.zeros_like(bias, dtype=lse.dtype) if needs[2] else None
        for columns, tiles in _tiles(hidden, weight):
            total = None if grad_weight is None else torch.zeros_like(weight[columns], dtype=lse.dtype)
            for rows in tiles:
                product = _product(hidden, weight, bias, rows, columns).requires_grad_(bool(transforms))
                with torch.enable_grad():
                    logits = _transformed(product, transforms)
                grad = (logits.detach() - lse[rows, None]).exp_().mul_(grad_lse[rows, None])
                index, is_here = _in_tile(places[rows], columns)
                grad.scatter_add_(1, index, (on_target * grad_expected[rows, None]).where(is_here, 0))
                grad = (grad.add_(grad_expected[rows, None], alpha=on_all) if on_all else grad).to(logits.dtype)
                grad = torch.autograd.grad(logits, product, grad)[0] if transforms else grad
                _add_product(None if grad_hidden is None else grad_hidden[rows], grad, weight[columns])
                _add_product(total, grad.T, hidden[rows])
                if grad_bias is not None:
                    grad_bias[columns] += grad.sum(0, dtype=lse.dtype)
            if grad_weight is not None and total is not None:
                grad_weight[columns] = total
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _tiles(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, list[slice]]]:
    """Yield each range of classes with the ranges of tokens."""
    height, width = DEVICE_TILE if is_accelerator(hidden.device) else CPU_TILE
    rows = [slice(start, start + height) for start in range(0, len(hidden), height)]
    for start in range(0, len(weight), width):
        yield slice(start, min(start + width, len(weight))), rows


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice, columns: slice) -> Tensor:
    # The operands are cast already, and backward may run under another autocast than forward.
    with torch.autocast(hidden.device.type, enabled=False) if autocasts(hidden.device) else nullcontext():
        return F.linear(hidden[rows], weight[columns], None if bias is None else bias[columns])


def _transformed(x: Tensor, transforms: Transforms) -> Tensor:
    for transform in transforms:
        x = transform(x)
    return x


def _in_tile(places: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """Return a column of indices into a tile, and whether each is the token's target."""
    index = places[:, None] - columns.start
    clamped = index.clamp(0, columns.stop - columns.start - 1)
    return clamped, clamped == index


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> None:
    if total is not None and total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total is not None:
        total.add_(left @ right)
