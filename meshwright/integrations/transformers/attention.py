"""Makes a model of transformers call our attention, with its masks in compact form.

Models branch on the name of their attention, so no config is changed and no name is registered. Instead, the two
lookups that turn a name into a function are extended. What they return acts otherwise only in a parallelized model.
"""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshwright.attention.api import ring_attention
from meshwright.attention.executor import fake_attention
from meshwright.base.errors import UnsupportedError
from meshwright.base.torch_compat import constant_for_compiler
from meshwright.integrations.transformers import compat
from meshwright.integrations.transformers.masks import CompactMask, compact_mask
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method
from meshwright.tensor.compile.opaque import GraphFunction, call_in_graph, graph_functions, is_capturing, run_opaque
from meshwright.tensor.dist_tensor import DistTensor

_NAMES = ("eager", "sdpa")

_OPERANDS = ("query", "key", "value", "attention_mask")

_MARK = "_meshwright_attention"
"""Modules whose attention we may run have this attribute. Backward can repeat a layer outside its model's forward."""

_KNOWN = frozenset({"dropout", "scaling", "softcap", "s_aux", "is_causal", "sliding_window", "output_attentions"})
"""These keywords of an attention function mean the same in all models."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.configs: tuple[Any, ...] = ()
        """This thread is inside a parallelized model, and the masks for these of its configs may be compact."""


_running = _Running()


def check_attention(model: nn.Module) -> None:
    """Raise if a part of the model was loaded with an attention that cannot take DistTensors."""
    for part in compat.pretrained_models(model):
        _check_name(part.config)


def _check_name(config: Any) -> None:
    if (name := compat.attention_name(config)) not in _NAMES:
        raise UnsupportedError(
            f'The attention "{name}" cannot take DistTensors. Load the model with attn_implementation="sdpa" '
            'or "eager"; Meshwright then runs its own kernels.'
        )


def use_distributed_attention(model: nn.Module) -> None:
    """Give each part of the model that allows it our version of the attention that its config names."""
    parts = compat.pretrained_models(model)
    replaceable = {part: compat.attention_is_replaceable(part) for part in parts}
    for part in parts:  # An inner part comes later, and has the last word on its own modules.
        for module in part.modules():
            vars(module)[_MARK] = replaceable[part]
        configs = tuple(inner.config for inner in compat.pretrained_models(part) if replaceable[inner])
        for name in ("forward", "generate") if hasattr(type(part), "generate") else ("forward",):
            wrap_method(part, name, _WithCompactMasks(part, configs))


@dataclass(eq=False)
class _WithCompactMasks:
    """A wrapper of a model's method, inside which transformers builds compact masks for the model's `configs`."""

    model: Any
    configs: tuple[Any, ...]

    def __call__(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        _extend_lookups()  # The model may have been unpickled in this process.
        _check_name(self.model.config)
        outer, _running.configs = _running.configs, self.configs
        try:
            return method(*args, **kwargs)
        finally:
            _running.configs = outer


@cache
def _extend_lookups() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    find_attention, find_mask = AttentionInterface.get_interface, AttentionMaskInterface.__getitem__

    def get_interface(self: Any, attn_implementation: Any, default: Callable[..., Any]) -> Callable[..., Any]:
        own = find_attention(self, attn_implementation, default)
        name = attn_implementation or "eager"
        return partial(_attention, own, name == "eager") if name in _NAMES else own

    def get_mask(self: Any, key: str) -> Callable[..., Any]:
        own = find_mask(self, key)
        return partial(_mask, own, key == "eager") if _running.configs and key in _NAMES else own

    AttentionInterface.get_interface = get_interface
    AttentionMaskInterface.__getitem__ = get_mask


def _mask(own: Callable[..., Any], eager: bool, *args: Any, **given: Any) -> Any:
    ours = any(given.get("config") is config for config in _running.configs)
    if ours and not args and _home(own) == "transformers.masking_utils":
        return compact_mask(own, eager, **given)
    return own(*args, **given)


def _attention(own: Callable[..., Any], eager: bool, module: Any, *args: Any, **given: Any) -> Any:
    """Run a layer's attention. `own` is the function that transformers would run, and serves wherever ours cannot."""
    if getattr(module, _MARK, False):
        operands: list[Any] = [*args, *(given.get(name) for name in _OPERANDS[len(args) :])]
        query, key, value, mask = operands[:4]
        sharded = len(args) <= 4 and key is not None and value is not None
        if sharded and (is_capturing() or _is_sharded(query)) and _is_standard(own, eager, module, mask, given):
            causal = given.get("is_causal")
            causal = getattr(module, "is_causal", True) if causal is None else causal
            dropout = 0.0 if eager and not module.training else given.get("dropout", 0.0)
            options = eager, bool(causal), dropout, given.get("scaling"), given.get("softcap")
            return call_in_graph("layer attention", options, query, key, value, mask, given.get("s_aux")), None
        args = tuple(map(_dense, args))
        given = {name: _dense(x) for name, x in given.items()}
    return own(module, *args, **given)


def _is_sharded(x: Tensor) -> bool:
    return isinstance(x, DistTensor)


def _dense(value: Any) -> Any:
    return value.dense() if isinstance(value, CompactMask) else value


def _is_standard(own: Callable[..., Any], eager: bool, module: Any, mask: Any, given: dict[str, Any]) -> bool:
    """Return whether `own` would compute what `_distributed_attention` does, and return nothing more."""
    # A function that the user has put in the library's place may do anything.
    if not (_home(own).startswith("transformers.") or _home(own) == type(module).__module__):
        return False
    parameters, words = _vocabulary(own)
    if any(given.get(name) is not None for name in (*parameters, "position_bias")):
        return False
    if not eager:
        return given.get("softcap") is None and given.get("s_aux") is None
    has_sinks = "s_aux" in words or ("sinks" in words and getattr(module, "sinks", None) is not None)
    return (
        not given.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False))
        and (given.get("softcap") is None or "softcap" in words)
        and (given.get("s_aux") is not None) == has_sinks
        and (mask is None or mask.dtype.is_floating_point)  # Eager attention adds even a bool mask to the scores.
    )


@constant_for_compiler
def _home(function: Callable[..., Any]) -> str:
    """Return the name of the module that has a function's code. `functools.wraps` would copy `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


@constant_for_compiler
def _vocabulary(function: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return an attention function's options that we do not know, and all names and strings that its code uses."""
    return _read_vocabulary(function)


@cache
def _read_vocabulary(function: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    options, code = list(inspect.signature(function).parameters)[5:], function.__code__
    words = {x for x in (*code.co_varnames, *code.co_names, *code.co_consts) if isinstance(x, str)}
    return tuple(set(options) - _KNOWN), tuple(words)


_Options = tuple[bool, bool, float, float | None, float | None]
"""Whether the layer's attention is eager, whether it is causal without a mask, its dropout, scale and softcap."""


def _layer_attention(options: _Options, query: Tensor, key: Tensor, value: Tensor, mask: Any, sink: Any) -> Tensor:
    """Attend. A compiled layer does so eagerly if the mask has values, since those change from step to step."""
    fits = isinstance(mask, CompactMask) and mask.shape[2:] == (query.shape[2], key.shape[2])
    if mask is None or (fits and mask.signature()):
        return _distributed_attention(options, query, key, value, mask, sink)
    return run_opaque(_distributed_attention, options, query, key, value, mask, sink)


def _fake_attention(options: _Options, query: Tensor, key: Tensor, value: Tensor, mask: Any, sink: Any) -> Tensor:
    return fake_attention(*(x.transpose(1, 2) for x in (query, key, value)), mask=mask, sink=sink)


graph_functions["layer attention"] = GraphFunction(_layer_attention, _fake_attention)


def _distributed_attention(
    layer: _Options, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, sink: Tensor | None
) -> Tensor:
    """Attend with our kernels. Inputs are (batch, heads, seq, dim), and the result is (batch, seq, heads, dim)."""
    eager, is_causal, dropout, scale, softcap = layer
    options = _mask_options(is_causal and not eager, attention_mask, query.shape[2], key.shape[2])
    scores: dict[str, Any] = {"softmax_scale": scale, "softcap": softcap, "dropout_p": dropout}
    causal = options.get("causal", False) and (options["alignment"] == "top-left" or query.shape[2] > 1)
    # A device's padding mask is never found to be all ones, and torch's kernels suit one query better than ours do.
    decodes = query.shape[2] == 1 and not (eager or query.is_cpu) and options.get("alignment") == "bottom-right"
    known = {"causal", "alignment", "attn_mask"} if decodes else {"causal", "alignment"}
    plain = options.keys() <= known and not (causal and options["alignment"] != "top-left")
    if plain and not scores["softcap"] and sink is None:
        mask = options.get("attn_mask")
        out = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if not eager or sink is not None or not options.keys() & {"key_padding_mask", "attn_mask"}:
        return ring_attention(q, k, v, learnable_sink=sink, **scores, **options).contiguous()
    # Eager attention masks with finfo.min. So a query that should see nothing, such as left padding, sees all keys
    # alike, and the last of those predicts the first token.
    out, lse = ring_attention(q, k, v, return_lse=True, **scores, **options)
    sees_nothing = lse.detach()[:, 0].isneginf().full()
    # Asking a device whether there are any would make the host wait in every layer.
    if not sees_nothing.is_cpu or sees_nothing.any():
        lowest = torch.full((), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
        out = out + ring_attention(q, k, v, query_padding_mask=sees_nothing, attn_mask=lowest, **scores)
    return out.contiguous()


def _mask_options(causal: bool, mask: Any, queries: int, keys: int) -> dict[str, Any]:
    """Return the options of `ring_attention` that mean the same as the mask that a layer has passed."""
    if isinstance(mask, CompactMask) and mask.options and mask.shape[2:] == (queries, keys):
        return mask.options
    if mask is not None:
        return {"attn_mask": mask.dense() if isinstance(mask, CompactMask) else mask}
    return {"causal": causal and queries > 1, "alignment": "top-left"}
