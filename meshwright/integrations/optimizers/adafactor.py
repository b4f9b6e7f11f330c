"""Splits Adafactor's row and column statistics as the rows and columns of their parameter are split.

transformers' Adafactor would make them as plain tensors, and a checkpoint from another mesh gives them whole.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.comm.world import communicator
from meshwright.parallel.forward_wrapper import Args, Kwargs
from meshwright.placement.layout import Layout
from meshwright.placement.partition import WHOLE
from meshwright.tensor.dist_tensor import DistTensor, local_of, wrap
from meshwright.tensor.redistribute import reshard
from meshwright.tensor.spec import Spec, spec_for

_AVERAGED_DIMS = {"row_var": -1, "col_var": -2, "exp_avg_sq_row": -1, "exp_avg_sq_col": -2}
"""The statistics of torch's Adafactor and of transformers'. In the first, the averaged dim stays, with size 1."""


class AdafactorAdapter:
    """`OptimizerAdapter` describes the methods that checkpoints call."""

    def serves(self, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, torch.optim.Adafactor) or _is_from_transformers(optimizer)

    def storable(self, state: dict[str, Any]) -> dict[str, Any]:
        return state

    def lay_out(self, optimizer: Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            for key, dim in _AVERAGED_DIMS.items():
                if isinstance(parameter, DistTensor) and isinstance(x := state.get(key), Tensor):
                    spec = _averaged(parameter, dim, keepdim=x.ndim == parameter.ndim)
                    if not isinstance(x, DistTensor) or x.layout != spec.layout:
                        state[key] = wrap(local_of(reshard(x, spec.layout)), spec)

    def before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        self.lay_out(optimizer)
        if not _is_from_transformers(optimizer):
            return args, kwargs
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            _make_state(optimizer)
            return args, kwargs

        def with_state() -> Any:
            loss = closure()  # Only now is it known which parameters have gradients.
            _make_state(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], with_state, *args[2:]), kwargs
        return args, {**kwargs, "closure": with_state}


def _is_from_transformers(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, getattr(sys.modules.get("transformers.optimization"), "Adafactor", ()))


def _make_state(optimizer: Optimizer) -> None:
    """Give each sharded matrix the state that transformers' first step would make for it, but split."""
    for group in optimizer.param_groups:
        for x in group["params"]:
            if not isinstance(x, DistTensor) or x.ndim < 2 or optimizer.state.get(x) or x.grad is None:
                continue
            state, dtype = optimizer.state[x], torch.promote_types(x.grad.dtype, torch.float32)
            state["step"] = 0
            if group["beta1"] is not None:
                state["exp_avg"] = torch.zeros_like(x.grad, dtype=dtype)
            for key in ("exp_avg_sq_row", "exp_avg_sq_col"):
                spec = _averaged(x, _AVERAGED_DIMS[key], keepdim=False)
                state[key] = wrap(x._local.new_zeros(spec.local_shape(communicator().rank), dtype=dtype), spec)
            state["RMS"] = 0


def _averaged(parameter: DistTensor, dim: int, *, keepdim: bool) -> Spec:
    """Return the shape and the layout of a mean over one dim."""
    dims = list(zip(parameter.shape, parameter.layout.partitions(parameter.ndim), strict=True))
    dim %= parameter.ndim
    dims[dim : dim + 1] = [(1, WHOLE)] * keepdim
    shape, partitions = zip(*dims, strict=True)
    return spec_for(shape, None, Layout.of(parameter.layout.mesh, partitions).bind(shape), parameter._spec.own_batches)
