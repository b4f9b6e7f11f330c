"""Runs torchao's 8-bit and fp8 Adams on local shards.

The library's step compiles its arithmetic for plain tensors, and knows only DTensor's shards. So it is called on a copy
of the optimizer whose parameters are the flattened shards, and whose state views the real optimizer's.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.base.errors import UnsupportedError
from meshwright.comm.world import communicator
from meshwright.integrations.optimizers import compat, quantized_state
from meshwright.integrations.optimizers.quantized_state import padded
from meshwright.parallel.forward_wrapper import Args, Kwargs
from meshwright.tensor.dist_tensor import DistTensor, local_of, parts_of
from meshwright.tensor.redistribute import reshard_for

_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}
"""The moments' names, each with whether it may be negative."""


class QuantizedAdamAdapter:
    """`OptimizerAdapter` describes the methods that checkpoints call."""

    def serves(self, optimizer: Optimizer) -> bool:
        return compat.is_torchao_adam(optimizer)

    def storable(self, state: dict[str, Any]) -> dict[str, Any]:
        return {key: quantized_state.from_torchao(x) if _has_byte_codes(x) else x for key, x in state.items()}

    def lay_out(self, optimizer: Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            for key, x in (self.storable(state) if isinstance(parameter, DistTensor) else dict(state)).items():
                if key in _SIGNED and isinstance(x, dict) and not quantized_state.is_laid_out(parameter, x):
                    state[key] = quantized_state.laid_out(optimizer, parameter, x, _SIGNED[key])

    def before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        self.lay_out(optimizer)
        sharded = [x for group in optimizer.param_groups for x in group["params"] if isinstance(x, DistTensor)]
        if not sharded:
            return args, kwargs
        name = type(optimizer).__name__
        if compat.has_own_step(optimizer):
            raise UnsupportedError(
                f"{name} replaces the step of a torchao optimizer, which runs on local shards. Use torchao's class, "
                "and put the rest in register_step_pre_hook or register_step_post_hook."
            )
        for x in sharded:
            if not optimizer.state.get(x) and _is_packed(compat.moment_on_meta(optimizer, x)):
                raise UnsupportedError(
                    f"{name} packs several elements in a byte, which shards may part. Use AdamW8bit."
                )
        twin: Any = object.__new__(type(optimizer))
        vars(twin).update(vars(optimizer), state={})
        twin.param_groups = _local_groups(optimizer, twin.state)
        return (twin, *args[1:]), kwargs


def _has_byte_codes(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "codes") and not _is_packed(x)


def _is_packed(moment: Any) -> bool:
    return hasattr(moment, "codes") and moment.codes.shape != moment.shape


def _local_groups(optimizer: Any, local_state: dict[Tensor, Any]) -> Iterator[dict[str, Any]]:
    """Yield a group for each parameter in turn. So the closure has run by then, and only one shard is ever copied."""
    parameters = ((group, x) for group in optimizer.param_groups for x in group["params"])
    for number, (group, x) in enumerate(parameters):
        if x.grad is None:
            continue
        state = optimizer.state[x]
        if not isinstance(x, DistTensor):
            local_state[x] = state
            yield group | {"params": [x]}
            continue
        if not state:
            _make_state(optimizer, x, state, group["amsgrad"])
        grad = local_of(reshard_for(type(optimizer).__name__, x.grad, x.layout))
        if grad.numel():
            draws = optimizer.bf16_stochastic_round and x.dtype == torch.bfloat16
            seeded = _seeded(x, int(state["step"]), number) if draws else nullcontext()
            with _flattened(optimizer, x, grad, state) as (flat, local_state[flat]), seeded:
                yield group | {"params": [flat]}
            del local_state[flat], flat
        else:
            state["step"] += 1
        x._aliases.after_write(parts_of(x) if x._aliases.copied_view else None)
        torch.autograd.graph.increment_version(x)


def _make_state(optimizer: Any, parameter: DistTensor, state: dict[str, Any], amsgrad: bool) -> None:
    """Quantize the parameters that one device would, however small their shards are."""
    quantizes = _has_byte_codes(compat.moment_on_meta(optimizer, parameter))
    state["step"] = torch.tensor(0.0)
    for key in list(_SIGNED)[: 3 if amsgrad else 2]:
        state[key] = (
            quantized_state.zeros(parameter, optimizer.block_size) if quantizes else torch.zeros_like(parameter)
        )


@contextmanager
def _flattened(
    optimizer: Optimizer, parameter: DistTensor, grad: Tensor, state: dict[str, Any]
) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Give the flat shard, with its gradient, and its state. What had to be copied is written back afterwards."""
    block_size = state["exp_avg"]["block_size"] if isinstance(state["exp_avg"], dict) else 1
    written: list[tuple[Tensor, Tensor]] = []

    def flattened(x: Tensor, fill: int = 0) -> Tensor:
        written.append((local := local_of(x), padded(local, block_size, fill).detach()))
        return written[-1][1]

    flat, local_state = flattened(parameter), dict(state)
    flat.grad = padded(grad, block_size)
    for key in _SIGNED.keys() & state.keys():
        if isinstance(moment := state[key], dict):
            codes = flattened(moment["codes"], compat.code_of_zero(optimizer, _SIGNED[key]))
            scales = local_of(moment["scales"])[0, : len(codes) // block_size].detach()
            local_state[key] = compat.quantized(optimizer, _SIGNED[key], parameter.dtype, codes, scales)
        else:
            local_state[key] = flattened(moment)
    yield flat, local_state
    for local, copy in written:
        if copy.data_ptr() != local.data_ptr():
            local.copy_(copy[: local.numel()].view(local.shape))


@contextmanager
def _seeded(parameter: DistTensor, step: int, number: int) -> Iterator[None]:
    """Give stochastic rounding a random stream of its own.

    Replicas must round alike, whatever their seeds are. And shards of different sizes must not leave the ranks'
    generators in different states.
    """
    layout, device = parameter.layout, parameter.device
    seed = hash((step, number, layout.mesh.index(layout.split_axes, communicator().rank))) % 2**63
    with torch.random.fork_rng([] if parameter.is_cpu else [device], device_type=device.type):
        (torch.default_generator if parameter.is_cpu else torch.get_device_module(device)).manual_seed(seed)
        yield
