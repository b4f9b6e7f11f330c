"""Gives local shards to the kernels of recurrent layers: those of flash-linear-attention, mamba-ssm and causal-conv1d.

transformers has a function with the same leading arguments for each, which calls the kernel if it is installed, and
else computes in plain torch. Both kinds are replaced in the Python modules that define a model's layers. The
replacement acts otherwise only when it gets a DistTensor.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshwright.base.errors import UnsupportedError
from meshwright.base.torch_compat import keep_from_compiler
from meshwright.tensor.compile.opaque import GraphFunction, call_in_graph, graph_functions, is_capturing, run_opaque
from meshwright.tensor.dispatch.call import splits
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.local_kernel import KernelDims, run_on_shards

Kernel = Callable[..., Any]

_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")
_ASK_FOR_STATES = ("output_final_state", "return_final_states", "return_last_state", "return_intermediate_states")
_MARK = "_meshwright_takes_dist_tensors"

_DELTA_RULE = KernelDims(
    positional=("bsg", "bsg", "bsh", "bsh"),
    keywords={"g": "bsh", "beta": "bsh", "initial_state": "bh", "A_log": "h"},
    results=("bsh", "bh"),
    main=2,
    offsets=frozenset({"cu_seqlens", "cu_seqlens_cpu"}),
)
_CHUNK_SCAN = KernelDims(
    positional=("bsh", "bsh", "h", "bsg", "bsg"),
    keywords={"D": "h", "z": "bsh", "dt_bias": "h", "initial_states": "bh", "seq_idx": "bs"},
    results=("bsh", "bh"),
    offsets=frozenset({"cu_seqlens"}),
)
_SELECTIVE_SCAN = KernelDims(
    ("bhs", "bhs", "h", "b_s", "b_s", "h", "bhs", "h"), {"D": "h", "z": "bhs", "delta_bias": "h"}, ("bhs", "bh")
)
_STATE_UPDATE = KernelDims(
    ("bh", "bh", "bh", "h", "bg", "bg", "h"), {"D": "h", "z": "bh", "dt_bias": "h"}, ("bh",), main=1, written=0
)
_CONVOLUTION = KernelDims(("bhs", "h", "h"), {"bias": "h", "seq_idx": "bs", "initial_states": "bh"}, ("bhs", "bh"))
_CONVOLUTION_UPDATE = KernelDims(("bhs", "bh", "h", "h"), {"bias": "h"}, ("bhs",), written=1)

_KERNELS: dict[str, KernelDims | None] = {
    name: dims
    for names, dims in [
        ("chunk_gated_delta_rule torch_chunk_gated_delta_rule chunk_kda chunk_kimi_delta_attention", _DELTA_RULE),
        ("fused_recurrent_gated_delta_rule torch_recurrent_gated_delta_rule", _DELTA_RULE),
        ("fused_recurrent_kda recurrent_kimi_delta_attention", _DELTA_RULE),
        ("mamba_chunk_scan_combined mamba2_chunk_scan", _CHUNK_SCAN),
        ("selective_scan_fn mamba_selective_scan", _SELECTIVE_SCAN),
        ("selective_state_update mamba_selective_state_update mamba2_selective_state_update", _STATE_UPDATE),
        ("causal_conv1d_fn", _CONVOLUTION),
        ("causal_conv1d_update", _CONVOLUTION_UPDATE),
        # Sparse attention's mask treats queries apart, as others do heads. It would be one plain tensor for all ranks.
        ("build_selection_mask", KernelDims(("bh",), {}, ("bh",))),
        # These fuse a whole layer. If transformers gets None from one, it calls the kernels of the parts.
        ("mamba_inner_fn mamba2_split_conv1d_scan_combined", None),
    ]
    for name in names.split()
}


def give_kernels_shards(model: nn.Module) -> None:
    """Replace the kernels that the model's layers can reach by name."""
    homes = {base.__module__ for kind in map(type, model.modules()) for base in kind.__mro__}
    for home in (homes | {"transformers.masking_utils"}) & sys.modules.keys():
        names, in_transformers = vars(sys.modules[home]), home.startswith("transformers.")
        for name in _KERNELS.keys() & names.keys():
            kernel, dims = names[name], _KERNELS[name]
            is_known = in_transformers or (dims and str(getattr(kernel, "__module__", "")).split(".")[0] in _PACKAGES)
            if is_known and callable(kernel) and getattr(kernel, _MARK, None) is not kernel:
                names[name] = _taking_dist_tensors(kernel, name, in_transformers)


_replaced: list[tuple[Kernel, str, bool]] = []
"""It has each kernel, with its name and whether it is transformers'. A compiled graph refers to it by number."""


def _taking_dist_tensors(kernel: Kernel, name: str, in_transformers: bool) -> Kernel:
    number, dims = len(_replaced), _KERNELS[name]
    _replaced.append((kernel, name, in_transformers))
    returns_pair, is_graph_call = dims is _DELTA_RULE, dims in (_DELTA_RULE, _CHUNK_SCAN, _SELECTIVE_SCAN, _CONVOLUTION)

    @functools.wraps(kernel, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_capturing():
            has_shards = any(isinstance(x, DistTensor) for x in (*args, *kwargs.values()))
            return _call(kernel, name, in_transformers, args, kwargs) if has_shards else kernel(*args, **kwargs)
        if dims is None:
            return None
        if not is_graph_call:
            return kernel(*args, **kwargs)
        if len(args) <= dims.main or len(args) > len(dims.positional) or any(kwargs.get(x) for x in _ASK_FOR_STATES):
            return _call(kernel, name, in_transformers, args, kwargs)  # The layer then runs eagerly.
        out = call_in_graph("recurrent kernel", number, dims.main, tuple(kwargs), *args, *kwargs.values())
        return (out, None) if returns_pair else out

    setattr(call, _MARK, call)
    return call


def _first_result(number: int, names: Sequence[str], *values: Any) -> Tensor:
    count = len(values) - len(names)
    found = _call(*_replaced[number], values[:count], dict(zip(names, values[count:], strict=True)))
    return found if isinstance(found, Tensor) else found[0]


graph_functions["recurrent kernel"] = GraphFunction(
    run=lambda number, main, names, *values: run_opaque(_first_result, number, names, *values),
    fake=lambda number, main, names, *values: torch.empty_like(values[main]),
)


def _call(kernel: Kernel, name: str, in_transformers: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not any(isinstance(x, DistTensor) for x in (*args, *kwargs.values())):
        return kernel(*args, **kwargs)
    if (dims := _KERNELS[name]) is None:
        return None
    args, kwargs, dims = _described(kernel, name, dims, in_transformers, list(args), dict(kwargs))
    plain_convolution = not any(kwargs.get(x) is not None for x in ("seq_idx", "initial_states", "return_final_states"))
    has_known_activation = kwargs.get("activation") in (None, "silu", "swish") and len(args) <= 3
    if dims is _CONVOLUTION and splits(args[0], 2) and plain_convolution and has_known_activation:
        return _causal_convolution(*args, **kwargs)
    return run_on_shards(kernel, name, dims, args, kwargs)


keep_from_compiler(_call)


def _described(
    kernel: Kernel, name: str, dims: KernelDims, in_transformers: bool, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any], KernelDims]:
    """Return a call with its leading arguments by position and the rest by name, and the dims of its tensors."""
    names = _parameter_names(kernel)
    while len(args) < min(len(names), len(dims.positional)) and names[len(args)] in kwargs.keys() - dims.keywords:
        args.append(kwargs.pop(names[len(args)]))
    if len(dims.positional) < len(args) <= len(names):
        kwargs |= dict(zip(names[len(dims.positional) :], args[len(dims.positional) :], strict=False))
        del args[len(dims.positional) :]
    # transformers passes on all of a model's keyword arguments, such as its positions, and the kernel ignores them.
    unknown = [key for key in kwargs.keys() - dims.keywords - dims.offsets if key in names or not in_transformers]
    others = {str(i): x for i, x in enumerate(args) if i >= len(dims.positional)} | {x: kwargs[x] for x in unknown}
    if odd := sorted(key for key, x in others.items() if isinstance(x, Tensor)):
        raise UnsupportedError(f"Meshwright does not know how to split the argument {odd[0]} of {name}; use local_map.")
    if dims is _STATE_UPDATE and args[0].ndim == 3:  # Without heads, all channels share B and C.
        dims = replace(dims, positional=[x.replace("g", "") for x in dims.positional])
    if dims is _SELECTIVE_SCAN and {args[3].ndim, args[4].ndim} != {3}:
        raise UnsupportedError(f"Meshwright splits {name} only for B and C of (batch, state, sequence); use local_map.")
    return args, kwargs, dims


@functools.cache
def _parameter_names(kernel: Kernel) -> list[str]:
    return [x.name for x in inspect.signature(kernel).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]


def _causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1, **_: Any
) -> Tensor:
    """Convolve along a split sequence with torch's operator, which exchanges only a halo."""
    reach, (channels, length) = (weight.shape[1] - 1) * dilation, x.shape[1:]
    out = F.conv1d(x.to(weight.dtype), weight[:, None], bias, 1, reach, dilation, channels)[..., :length]
    return (F.silu(out) if activation else out).to(x.dtype)
