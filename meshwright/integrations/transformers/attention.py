"""Makes a model of transformers call our attention, with its masks in compact form, whichever it was loaded with.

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
from meshwright.base.interception import intercept
from meshwright.base.torch_compat import constant_for_compiler
from meshwright.integrations.transformers import compat, flash
from meshwright.integrations.transformers.masks import CompactMask, compact_flex_mask, compact_mask
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method
from meshwright.tensor.compile.opaque import GraphFunction, call_in_graph, graph_functions, is_capturing, run_opaque
from meshwright.tensor.dist_tensor import DistTensor

_NAMES = ("eager", "sdpa", "flex_attention")
"""These get compact masks. Flash attention has only a padding mask to begin with."""

_FLASH, _FLEX = "transformers.integrations.flash_attention", "transformers.integrations.flex_attention"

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
    from transformers import AttentionInterface

    name = compat.attention_name(config)
    if (
        name not in _NAMES
        and not name.startswith("flash_attention_")
        and _home(AttentionInterface().get(name)) != _FLASH
    ):
        raise UnsupportedError(
            f'The attention "{name}" cannot take DistTensors. Load the model with attn_implementation="sdpa", '
            '"eager", or flash or flex attention; Meshwright then runs its own kernels.'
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
        if _home(own) == _FLASH:
            return partial(_marking_flash, own)
        return partial(_attention, own, name) if name in _NAMES else own

    def get_mask(self: Any, key: str) -> Callable[..., Any]:
        own = find_mask(self, key)
        return partial(_mask, own, key) if _running.configs and key in _NAMES else own

    AttentionInterface.get_interface = get_interface
    AttentionMaskInterface.__getitem__ = get_mask
    flash_function = compat.flash_function()
    intercept(flash_function, partial(_flash_attention, tuple(inspect.signature(flash_function).parameters)))


def _mask(own: Callable[..., Any], name: str, *args: Any, **given: Any) -> Any:
    ours = any(given.get("config") is config for config in _running.configs)
    if ours and not args and _home(own) == "transformers.masking_utils":
        return compact_flex_mask(**given) if name == "flex_attention" else compact_mask(own, name == "eager", **given)
    return own(*args, **given)


def _attention(own: Callable[..., Any], name: str, module: Any, *args: Any, **given: Any) -> Any:
    """Run a layer's attention. `own` is the function that transformers would run, and serves wherever ours cannot."""
    if getattr(module, _MARK, False):
        operands: list[Any] = [*args, *(given.get(name) for name in _OPERANDS[len(args) :])]
        query, key, value, mask = operands[:4]
        sharded = len(args) <= 4 and key is not None and value is not None
        eager, flex = name == "eager", name == "flex_attention"
        # Flex attention would be slow under a dense mask, so ours serves for plain tensors too.
        if sharded and (flex or is_capturing() or _is_sharded(query)) and _is_standard(own, name, module, mask, given):
            causal = False if flex else given.get("is_causal")
            causal = getattr(module, "is_causal", True) if causal is None else causal
            dropout = 0.0 if eager and not module.training else given.get("dropout", 0.0)
            options = eager, bool(causal), dropout, given.get("scaling"), given.get("softcap")
            return call_in_graph("layer attention", options, query, key, value, mask, given.get("s_aux")), None
        args = tuple(map(_dense, args))
        given = {name: _dense(x) for name, x in given.items()}
    return own(module, *args, **given)


def _marking_flash(own: Callable[..., Any], module: Any, *args: Any, **given: Any) -> Any:
    """`own` casts and transposes, and hands its keywords on to the function that `_flash_attention` intercepts."""
    return own(module, *args, **given, **({_MARK: True} if getattr(module, _MARK, False) else {}))


def _flash_attention(names: tuple[str, ...], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    q, k, v, mask = (given.get(name) for name in names[:4])
    if not (_MARK in given or (not is_capturing() and _is_sharded(q))):  # type: ignore[arg-type]
        return own(*args, **kwargs)
    assert q is not None and k is not None and v is not None
    if given.get("block_table") is not None:
        raise UnsupportedError("A parallelized model cannot attend to a paged cache. Use generate's default cache.")
    if given.get("target_dtype") and q.dtype == torch.float32:
        q, k, v = (x.to(given["target_dtype"]) for x in (q, k, v))
    for name in _ignored_by_flash(given.get("attn_implementation")):
        given[name] = None
    edges = [given.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    edges = edges[:2] if mask is None and all(x is not None for x in edges) else [None, None]
    positions = given.get("position_ids")
    if mask is not None or edges[0] is not None or positions is None or q.shape[0] != 1 or q.shape[1] != k.shape[1]:
        positions = None
    window, dropout = given.get("sliding_window"), given.get("dropout") or 0.0
    options = bool(given["is_causal"]), window, dropout, given.get("softmax_scale"), given.get("softcap")
    return call_in_graph("flash attention", options, q, k, v, given.get("s_aux"), mask, positions, *edges)


@constant_for_compiler
def _ignored_by_flash(name: str | None) -> tuple[str, ...]:
    return compat.options_that_flash_ignores(name)


def _is_sharded(x: Tensor) -> bool:
    return isinstance(x, DistTensor)


def _dense(value: Any) -> Any:
    return value.dense() if isinstance(value, CompactMask) else value


def _is_standard(own: Callable[..., Any], kind: str, module: Any, mask: Any, given: dict[str, Any]) -> bool:
    """Return whether `own` would compute what `_distributed_attention` does, and return nothing more."""
    # A function that the user has put in the library's place may do anything.
    if not (_home(own).startswith("transformers.") or _home(own) == type(module).__module__):
        return False
    parameters, words = _vocabulary(own)
    if any(given.get(name) is not None for name in (*parameters, "position_bias")):
        return False
    if kind == "flex_attention":
        # It refuses dropout, and adds the first head of a mask of any dtype to the scores.
        fits = mask is None or (isinstance(mask, Tensor) and mask.dtype.is_floating_point and mask.shape[1] == 1)
        return fits and _home(own) == _FLEX and not given.get("dropout") and not given.get("output_attentions")
    if kind == "sdpa":
        return given.get("softcap") is None and given.get("s_aux") is None
    has_sinks = "s_aux" in words or ("sinks" in words and getattr(module, "sinks", None) is not None)
    return (
        not given.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False))
        and (given.get("softcap") is None or "softcap" in words)
        and (given.get("s_aux") is not None) == has_sinks
        and (mask is None or mask.dtype.is_floating_point)  # Eager attention adds even a bool mask to the scores.
    )


@constant_for_compiler
def _home(function: object) -> str:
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


def _flash_layer(options: Any, q: Tensor, k: Tensor, v: Tensor, sink: Any, *masks: Any) -> Tensor:
    if all(x is None for x in masks):
        return _distributed_flash(options, q, k, v, sink, *masks)
    return run_opaque(_distributed_flash, options, q, k, v, sink, *masks)


def _fake_flash(options: Any, q: Tensor, k: Tensor, v: Tensor, sink: Any, *masks: Any) -> Tensor:
    return fake_attention(q, k, v, sink=sink)


graph_functions["flash attention"] = GraphFunction(_flash_layer, _fake_flash)


def _distributed_flash(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, sink: Any, mask: Any, positions: Any, q_edges: Any, k_edges: Any
) -> Tensor:
    """Do what flash attention does with a layer's tensors, which are (batch, seq, heads, dim)."""
    causal, sliding_window, dropout, scale, softcap = layer
    shape, window, kept = (*q.shape[:3], v.shape[3]), flash.window_for(sliding_window, k.shape[1]), None
    options = {"causal": causal, "alignment": "top-left" if q.shape[1] == k.shape[1] else "bottom-right"}
    options |= {"window_size": window} if window else {}
    if mask is not None:
        options, kept = flash.padded(mask, q.shape[1], k.shape[1], causal, window)
        options.setdefault("alignment", "bottom-right")
    elif q_edges is not None:
        # These boundaries count through all rows.
        q, k, v = (x if len(x) == 1 else x.flatten(0, 1)[None] for x in (q, k, v))
        options |= {"cu_seqlens_q": q_edges, "cu_seqlens_k": k_edges, "alignment": "bottom-right"}
    elif positions is not None and positions.shape == q.shape[:2]:
        options |= {} if (edges := flash.documents(positions)) is None else {"cu_seqlens": edges}
    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    out = _attend(query, key, value, sink, options, False, dropout, scale, softcap)
    out = out if out.shape == shape else out.view(shape)
    return out if kept is None else torch.where(kept[..., None, None], out, 0)


def _distributed_attention(
    layer: _Options, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, sink: Tensor | None
) -> Tensor:
    """Attend with our kernels. Inputs are (batch, heads, seq, dim), and the result is (batch, seq, heads, dim)."""
    eager, is_causal, dropout, scale, softcap = layer
    options = _mask_options(is_causal and not eager, attention_mask, query.shape[2], key.shape[2])
    return _attend(query, key, value, sink, options, eager, dropout, scale, softcap)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sink: Tensor | None,
    options: dict[str, Any],
    eager: bool,
    dropout: float,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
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
