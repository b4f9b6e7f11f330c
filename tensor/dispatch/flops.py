"""Tells a rank's watchers of each matrix product: how much arithmetic it is, and how the ranks divide that."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import torch

from meshwright.base.injection import injectable
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.reshard.watcher import ReshardWatcher
from meshwright.tensor.dispatch.call import OpCall, OpStrategy

aten = torch.ops.aten

_LEFT_OPERAND = dict.fromkeys([aten.mm, aten.bmm, aten.mv, aten._scaled_mm, aten._grouped_mm], 0)
_LEFT_OPERAND |= dict.fromkeys([aten.addmm, aten.baddbmm, aten.addmv], 1)


class Product(NamedTuple):
    """A matrix product, a convolution, a call of attention, or a layer of experts."""

    flops: int
    """These are one device's. Attention counts as if it had no mask."""
    mesh: Mesh
    splits: tuple[tuple[Partition, int], ...]
    """It has the partition and the length of each dim along which ranks divide the work."""
    rows: int
    """Its input has at least this many elements, so the gathering of a smaller tensor cannot have made that whole."""
    has_weights: bool = True
    """It is False for attention and batched products, both of whose operands a model usually computes."""

    @staticmethod
    def of(
        flops: int, layout: Layout, shape: Shape, rows: int, more: Iterable[tuple[Partition, int]] = ()
    ) -> "Product":
        """Describe work that is divided as a tensor of this layout and shape is, and along `more` dims."""
        return Product(flops, layout.mesh, (*((x, shape[dim]) for dim, x in layout.dims), *more), rows)


class ProductWatcher(ReshardWatcher, ABC):
    @abstractmethod
    def computes(self, product: Product) -> None:
        """Take note of a product in which this rank's mesh takes part."""


@injectable
def report_product(product: Product) -> None:
    for watcher in communicator().watchers:
        if isinstance(watcher, ProductWatcher):
            watcher.computes(product)


def product_of(call: OpCall, strategy: OpStrategy) -> Product | None:
    """Return the arithmetic of an operator that runs by `strategy`, or None if it is no product."""
    if call.op is aten.convolution.default:
        place, (x, weight, *_) = 0, call.operands
        flops, rows = 2 * prod(x.shape if call["transposed"] else call.shape) * prod(weight.shape[1:]), prod(x.shape)
    elif call.op.overloadpacket in _LEFT_OPERAND:
        x, right = call.operands[(place := _LEFT_OPERAND[call.op.overloadpacket]) :][:2]
        flops, rows = 2 * prod(x.shape) * (right.shape[-1] if right.ndim > 1 else 1), prod(x.shape[:-1])
    else:
        return None
    is_batched = call.op.overloadpacket in (aten.bmm, aten.baddbmm)
    summed = {axis for axis, _ in strategy.outputs[0].partials}
    inner = [(own, x.shape[dim]) for dim, own in strategy.inputs[place].dims if {*own.axes} <= summed]
    return Product.of(flops, strategy.outputs[0], call.shape, rows, inner)._replace(has_weights=not is_batched)
