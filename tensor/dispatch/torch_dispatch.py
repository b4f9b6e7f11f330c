"""Runs an operator on DistTensors, below autograd. This is the hot path: all choices are made once, in `decide`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.base.torch_compat import Operator
from meshwright.comm.world import communicator, known_rank
from meshwright.reshard.executor import execute
from meshwright.tensor.debug import ImplicitTag, dispatches_operators, report_fallback
from meshwright.tensor.dispatch import registry
from meshwright.tensor.dispatch.call import OpCall, as_list
from meshwright.tensor.dispatch.decide import ShardingDecision, decide
from meshwright.tensor.dispatch.flops import report_product
from meshwright.tensor.dist_tensor import (
    DistTensor,
    aliases_of_view,
    is_ordinary,
    local_of,
    rebind,
    record_write,
    wrap,
    wrap_detached,
    wrap_view,
)
from meshwright.tensor.random import draw_key
from meshwright.tensor.spec import Spec, spec_for

_DETACH = torch.ops.aten.detach.default

_CACHE_SIZE = 16384
_decisions: dict[Any, ShardingDecision | None] = {}
registry.derived.append(_decisions)

_pointwise: dict[int, tuple[bool, Operator]] = {}
"""It says by id whether an operator is pointwise, since an operator's hash is slow.

It keeps the operator alive, so that the id is not reused.
"""


@dispatches_operators
def dispatch(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Implement `__torch_dispatch__`: look up or make the decision for this call, and carry it out."""
    # Autograd detaches each saved tensor and each parameter's gradient, so no operator is called as often.
    if op is _DETACH:
        return wrap_detached(args[0])
    number, rank = id(op), known_rank()
    if number not in _pointwise:
        _pointwise[number] = torch.Tag.pointwise in op.tags, op
    # An optimizer passes new floats at every step; they must not make each call look new.
    exact = not _pointwise[number][0]
    parts: list[Any] = [number]
    operands: list[Any] = []
    local_args = _describe(args, parts, operands, exact)
    local_kwargs = kwargs
    if kwargs:
        parts += kwargs
        local_kwargs = dict(zip(kwargs, _describe(kwargs.values(), parts, operands, exact), strict=True))
    key = tuple(parts)
    decision = _decisions.get(key)
    if decision is None and key not in _decisions:
        decomposition = registry.find_decomposition(op)
        if decomposition and (result := decomposition(op, args, kwargs)) is not NotImplemented:
            return result
        call = OpCall(op, args, kwargs)
        decision = decide(call)
        if len(_decisions) >= _CACHE_SIZE:
            del _decisions[next(iter(_decisions))]
        # Simulated ranks share the cache, and a decomposition may have declined only because this rank holds nothing.
        if rank in call.mesh or not decomposition:
            _decisions[key] = decision
    if decision is None:
        return torch_compat.decompose(op, args, kwargs)
    if rank not in decision.replicated.mesh:
        return _outside_mesh(OpCall(op, args, kwargs), decision, operands, rank)
    if decision.compared:
        communicator().compare(decision.replicated.mesh.ranks, decision.compared)
    if decision.product:
        report_product(decision.product)
    if decision.simple:
        shard = decision.kernel(local_args, local_kwargs, rank) if decision.kernel else op(*local_args, **local_kwargs)
        if decision.is_view:
            base = operands[0]
            aliases = aliases_of_view(base, base._local, base._spec.layout, shard)
            return wrap_view(base, shard, decision.simple, aliases, base._offset + decision.offsets[0])
        return wrap(shard, decision.simple)
    return _run(op, args, kwargs, decision, operands, rank)


def _run(
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    decision: ShardingDecision,
    operands: list[Any],
    rank: int,
) -> Any:
    """Run a call that needs more than one computation on the shards: reshards, writes or several results."""
    shards = list(map(local_of, operands))
    if decision.reshards:
        if decision.gathers:
            report_fallback(op)
        moved = execute(list(decision.reshards.values()), [shards[i] for i in decision.reshards], tag=ImplicitTag(op))
        for i, shard in zip(decision.reshards, moved, strict=True):
            shards[i] = shard
    supply = iter(shards)
    local_args = _substitute(args, supply)
    local_kwargs = dict(zip(kwargs, _substitute(kwargs.values(), supply), strict=True)) if kwargs else kwargs
    result = decision.kernel(local_args, local_kwargs, rank) if decision.kernel else op(*local_args, **local_kwargs)

    targets = _write_back(op, decision, operands, shards) if decision.written else {}
    results = as_list(result)
    if decision.reduce_now:
        partial_values = [results[i] for i in decision.reduce_now]
        reduced = execute(list(decision.reduce_now.values()), partial_values, tag=ImplicitTag(op))
        for i, shard in zip(decision.reduce_now, reduced, strict=True):
            results[i] = shard
    for i, shard in enumerate(results):
        # A sparse or quantized result of the fallback stays plain, and so counts as replicated.
        if not isinstance(shard, torch.Tensor) or (decision.outputs is None and not is_ordinary(shard)):
            continue
        if id(shard) in targets:
            results[i] = targets[id(shard)]
        elif decision.is_view:
            results[i] = _view(decision, operands[0], shards[0], shard, _spec(decision, i, shard), i)
        else:
            results[i] = wrap(shard, _spec(decision, i, shard))
    return type(result)(results) if isinstance(result, list | tuple) else results[0]


def _describe(values: Iterable[Any], key: list[Any], operands: list[Any], exact: bool) -> list[Any]:
    """Return the arguments with local shards in place of DistTensors.

    It also appends everything that a decision may depend on to `key`, and each tensor to `operands`.
    """
    local = []
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            operands.append(value)
            if value._aliases.checks_reads:
                value._aliases.before_read()
            key.append(value._spec)
            value = value._local
            key.append(value.dtype)
        elif kind is list or kind is tuple:
            key += (list, len(value))
            value = _describe(value, key, operands, exact)
        elif isinstance(value, torch.Tensor):
            operands.append(value)
            key += (value.shape, value.stride(), value.dtype)
        else:
            key += (kind, value if (exact or kind not in (int, float)) and kind is not torch.Generator else None)
        local.append(value)
    return local


def _substitute(values: Iterable[Any], shards: Iterator[torch.Tensor]) -> list[Any]:
    return [
        next(shards)
        if isinstance(value, torch.Tensor)
        else _substitute(value, shards)
        if isinstance(value, list | tuple)
        else value
        for value in values
    ]


def _spec(decision: ShardingDecision, number: int, result: torch.Tensor) -> Spec:
    spec = decision.outputs[number] if decision.outputs else None
    return spec or spec_for(tuple(result.shape), result.stride(), decision.replicated, decision.own_batches)


def _write_back(
    op: Operator, decision: ShardingDecision, operands: list[Any], shards: list[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Finish an operator's writes. Return each written operand by the id of the shard that the operator was given."""
    targets = {}
    for i, write_back in decision.written.items():
        targets[id(shards[i])] = operands[i]
        if not isinstance(target := operands[i], DistTensor):
            continue
        if decision.outputs is None and shards[i].shape != target._spec.shape:
            if 0 not in target._spec.shape:
                raise UnsupportedError(f"{op} would resize a DistTensor of shape {target._spec.shape}, given as `out`.")
            rebind(target, wrap(shards[i], _spec(decision, i, shards[i])))
        elif write_back:
            execute([write_back], [shards[i]], [target._local], ImplicitTag(op))
        record_write(target, op)
    return targets


def _view(
    decision: ShardingDecision, base: Any, viewed: torch.Tensor, shard: torch.Tensor, spec: Spec, number: int
) -> DistTensor:
    """Wrap `shard`, a view of `viewed`, which is either the local shard of `base` or a resharded copy of it."""
    aliases = aliases_of_view(base, viewed, decision.reshards[0].dst if decision.reshards else base._spec.layout, shard)
    offset = base._offset + decision.offsets[number] if decision.offsets else base._offset
    return wrap_view(base, shard, spec, aliases, offset)


def _outside_mesh(call: OpCall, decision: ShardingDecision, operands: list[Any], rank: int) -> Any:
    """Run a call on a rank outside the mesh. It computes nothing, but follows the shapes to build the same graph."""
    targets = [operands[i] for i in decision.written]
    dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(call.op.tags)
    if dynamic or not all(isinstance(target, DistTensor) for target in targets):
        raise LayoutError(f"{call.op} needs the values of a tensor on {call.mesh}, but rank {rank} is outside it.")
    for target in targets:
        target._aliases.after_write_elsewhere()
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        draw_key(decision.replicated, call["generator"])  # To stay in step with the others' random stream.
    results = []
    for i, out in enumerate(call.outputs):
        if out is not None:
            spec = _spec(decision, i, out)
            shard = torch.empty(spec.local_shape(rank), dtype=out.dtype, device=call["device"] or operands[0].device)
            written = [operands[j] for j in decision.written if call.meta_operands[j] is out]
            if decision.is_view:
                base = operands[0]
                aliases = aliases_of_view(base, base._local, base._spec.layout, base._local)
                out = wrap_view(base, shard, spec, aliases, base._offset + int(out.storage_offset()) * out.itemsize)
            else:
                out = written[0] if written else wrap(shard, spec)
        results.append(out)
    return type(call.meta_result)(results) if isinstance(call.meta_result, list | tuple) else results[0]
