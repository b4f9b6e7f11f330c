"""Holds a moment of torchao's 8-bit optimizers as ordinary DistTensors, which checkpoints store as they are.

Each rank cuts its flattened shard into blocks, of which the last may be short. A moment is a dict:

    codes       One byte for each element, in the parameter's shape and layout.
    scales      A row for each shard, with one number for each of its blocks.
    block_size  The number of elements in a block.
    layout      The layout whose shards were cut. After a load it may differ from the parameter's.
"""

import json
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from meshwright.checkpoint.errors import CheckpointError
from meshwright.comm.world import communicator
from meshwright.integrations.optimizers import compat
from meshwright.placement.layout import Layout, Shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition
from meshwright.placement.region import length
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.redistribute import reshard
from meshwright.tensor.spans import indices
from meshwright.tensor.spec import spec_for

Moment = dict[str, Any]

_UNSPLIT = Layout.of(Mesh({"all": 1}))


def zeros(parameter: DistTensor, block_size: int) -> Moment:
    codes = parameter._local.new_zeros(parameter._local.shape, dtype=torch.uint8)
    return _moment(parameter, codes, codes.new_zeros(0, dtype=torch.float32), block_size)


def from_torchao(moment: Any) -> Moment:
    """Describe the library's moment of a whole parameter. Nothing is copied."""
    codes, scales = moment.codes.view(torch.uint8), moment.scale[None]
    return {"codes": codes, "scales": scales, "block_size": moment.block_size, "layout": _encoded(_UNSPLIT, codes.ndim)}


def padded(local: Tensor, block_size: int, fill: int = 0) -> Tensor:
    """Flatten a shard, and fill up its last block. A contiguous shard of whole blocks is not copied."""
    flat, missing = local.contiguous().view(-1), -local.numel() % block_size
    return F.pad(flat, (0, missing), value=fill) if missing else flat


def laid_out(optimizer: Optimizer, parameter: Tensor, moment: Moment, signed: bool) -> Any:
    """Return a moment with the blocks of the parameter's layout. For a plain parameter, return the library's own."""
    codes, scales, block_size = moment["codes"], moment["scales"].float(), moment["block_size"]
    layout = parameter.layout if isinstance(parameter, DistTensor) else None
    cut_alike = layout is not None and moment["layout"] == _encoded(layout, parameter.ndim)
    if layout is not None and cut_alike:
        # torch's `load_state_dict` casts all state to the parameter's dtype, and a checkpoint may give it whole.
        codes, scales = reshard(codes, layout).to(torch.uint8), reshard(scales, _rows(layout))
        return moment | {"codes": codes, "scales": scales}
    if layout is not None:
        codes = local_of(reshard(codes, layout))
    whole_scales = scales.full() if isinstance(scales, DistTensor) else scales
    each = _scale_of_each(parameter, moment, whole_scales)
    codes, scales = _requantized(optimizer, signed, codes.to(torch.uint8), each, block_size)
    if isinstance(parameter, DistTensor):
        return _moment(parameter, codes, scales, block_size)
    return compat.quantized(optimizer, signed, parameter.dtype, codes, scales)


def is_laid_out(parameter: Tensor, moment: Moment) -> bool:
    codes, scales = moment["codes"], moment["scales"]
    return (
        isinstance(parameter, DistTensor)
        and type(codes) is type(scales) is DistTensor
        and (codes.dtype, scales.dtype) == (torch.uint8, torch.float32)
        and (codes.layout, scales.layout) == (parameter.layout, _rows(parameter.layout))
        and moment["layout"] == _encoded(parameter.layout, parameter.ndim)
    )


def _moment(parameter: DistTensor, codes: Tensor, scales: Tensor, block_size: int) -> Moment:
    """Wrap this rank's codes and scales. Every row of scales is as long as that of the largest shard."""
    shape, layout = parameter._spec.shape, parameter.layout
    table = spec_for(_table_shape(shape, layout, block_size), None, _rows(layout), parameter._spec.own_batches)
    row = F.pad(scales, (0, table.shape[1] - len(scales))).view(1, -1) if communicator().rank in layout.mesh else scales
    return {
        "codes": wrap(codes, spec_for(shape, None, layout, table.own_batches)),
        "scales": wrap(row.view(table.local_shape(communicator().rank)), table),
        "block_size": block_size,
        "layout": _encoded(layout, len(shape)),
    }


def _table_shape(shape: Shape, layout: Layout, block_size: int) -> Shape:
    largest = prod(int(cut.lengths.max()) for cut in layout.cuts(shape))
    return layout.mesh.count(layout.split_axes), -(-largest // block_size)


@lru_cache(maxsize=1024)
def _rows(layout: Layout) -> Layout:
    return Layout.of(layout.mesh, [Partition.chunks(layout.split_axes)])


@lru_cache(maxsize=1024)
def _encoded(layout: Layout, ndim: int) -> bytes:
    """Describe a layout in bytes, since torch's `load_state_dict` garbles strings."""
    return json.dumps([dict(zip(layout.mesh.axes, layout.mesh.shape, strict=True)), layout.notation(ndim)]).encode()


def _scale_of_each(parameter: Tensor, moment: Moment, scales: Tensor) -> Tensor:
    """Return, for each element of this rank's shard, the scale of the block in which it was quantized."""
    shape, device = tuple(parameter.shape), parameter.device
    try:
        axes, notation = json.loads(moment["layout"])
        old = Layout(Mesh(axes), notation).bind(shape)
        if moment["block_size"] < 1 or scales.shape != _table_shape(shape, old, moment["block_size"]):
            raise ValueError(f"Its scales have the shape {tuple(scales.shape)}.")
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The quantized state of a parameter of shape {shape} is damaged. {error}") from error
    if not local_of(parameter).numel():
        return scales.new_zeros(0, device=device)
    region = parameter.layout.region(shape, communicator().rank) if isinstance(parameter, DistTensor) else None
    shard = offset = torch.zeros((), dtype=torch.int64)
    for dim, partition in enumerate(old.partitions(len(shape))):
        # For each index of this dim: which part of the dim had it, at which place, and how long that part was.
        spans, facts = partition.spans(shape[dim], old.mesh), torch.empty(3, shape[dim], dtype=torch.int64)
        for number, span in enumerate(spans):
            held = indices(span, facts.device)
            facts[0, held], facts[1, held], facts[2, held] = number, torch.arange(length(span)), length(span)
        part, place, size = (facts[:, indices(region[dim], facts.device)] if region else facts).to(device)
        shard, offset = shard.to(device)[..., None] * len(spans) + part, offset.to(device)[..., None] * size + place
    return scales.to(device)[shard, offset // moment["block_size"]].view(-1)


def _requantized(
    optimizer: Optimizer, signed: bool, codes: Tensor, each: Tensor, block_size: int
) -> tuple[Tensor, Tensor]:
    """Return the codes and scales for a shard's own blocks. A block that had one scale is not rounded again."""
    if not codes.numel():
        return codes, each
    old = padded(codes, block_size, compat.code_of_zero(optimizer, signed))
    each = torch.cat([each, each[-1:].expand(len(old) - len(each))])
    new = torch.empty_like(old).view(-1, block_size)
    scales = each.new_empty(len(new))
    values = compat.quantized(optimizer, signed, torch.float32, old, each).dequantize()
    compat.quantized(optimizer, signed, torch.float32, new.view(-1), scales).copy_(values)
    least, most = each.view(-1, block_size).aminmax(dim=1)
    new = torch.where((least == most)[:, None], old.view(-1, block_size), new)
    return new.view(-1)[: codes.numel()].view(codes.shape), torch.where(least == most, most, scales)
