"""Makes torch's `flex_attention` take DistTensors, eagerly and under either kind of compiling."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from meshwright.attention.flex.captured import Mod
from meshwright.attention.flex.local_call import Results, local_call
from meshwright.base import torch_compat
from meshwright.base.interception import intercept
from meshwright.tensor.compile.opaque import is_capturing, run_opaque
from meshwright.tensor.dispatch.torch_function import torch_function_override
from meshwright.tensor.dist_tensor import DistTensor


def _flex_attention(
    own: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = query, key, value, score_mod, block_mask
    if is_capturing() or DistTensor not in (type(query), type(key), type(value)):
        return own(*given, scale, enable_gqa, *args, **kwargs)
    return _on_shards(own, given, (scale, enable_gqa, *args), kwargs, torch.compiler.is_dynamo_compiling())


def _on_shards(own: Any, given: tuple[Any, ...], args: Any, kwargs: Any, compiled: bool, unfused: bool = False) -> Any:
    """`torch.compile` skips this frame, and compiles the local call in it with the user's options."""
    local, results = local_call(*given, args[1], reads_blocks=compiled, keeps_blocks=unfused)  # type: ignore[misc]
    with _hooks_outside_traces():
        found = _call(own, *local, *args, **kwargs)
    return results.join(found)


def _hooks_outside_traces() -> AbstractContextManager[Any]:
    """torch traces the gradient of `score_mod` during forward. That must not set off a checkpoint's recomputation."""
    if not (hooks := torch_compat.innermost_hooks()):
        return nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.detach(), None) if get_proxy_mode() else (None, pack(x)),
        lambda saved: unpack(saved[1]) if saved[0] is None else saved[0],
    )


def _call(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo would not begin a graph in a frame of torch's own."""
    return own(*args, **kwargs)


@torch_function_override(torch_compat.flex_operator())
def _in_a_graph(*args: Any) -> tuple[Any, ...]:
    """Run the node that `compile` captures for `flex_attention`. A record has it as one eager call."""
    call = torch_compat.FlexCall.of(*args)
    out, lse = run_opaque(partial(_run_node, call.without_tensors()), *args[:3], *call.tensors)
    return out, lse, lse.detach()


def _run_node(call: torch_compat.FlexCall, query: Tensor, key: Tensor, value: Tensor, *tensors: Any) -> Any:
    score_mod, mask_mod, lists = call.bound(tensors)
    mask = BlockMask.from_kv_blocks(*lists, call.block_size, mask_mod, call.lengths)
    function = flex_attention if query.is_cpu else _fused()  # The compiled CPU kernel gives no lse.
    given, options = (query, key, value, score_mod, mask), {"kernel_options": call.options}
    options["return_aux"] = AuxRequest(lse=True)
    out, aux = _on_shards(function, given, (call.scale, True), options, compiled=True, unfused=query.is_cpu)
    return out, aux.lse if call.options.get("BACKEND") == "FLASH" else aux.lse / math.log(2)


@cache
def _fused() -> Callable[..., Any]:
    return torch.compile(flex_attention)


torch_compat.keep_from_compiler(_on_shards, recursive=False)
for _function in (local_call, Results.join, _hooks_outside_traces):
    torch_compat.keep_from_compiler(_function)
intercept(flex_attention, _flex_attention)
