"""Makes a model of transformers call our attention, with its masks in compact form."""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meshwright.attention.api import ring_attention
from meshwright.base.errors import UnsupportedError
from meshwright.integrations.transformers import compat
from meshwright.integrations.transformers.masks import CompactMask, compact_mask
from meshwright.tensor.dist_tensor import DistTensor

PREFIX = "meshwright_"


def check_attention(model: nn.Module) -> None:
    """Raise if a part of the model was loaded with an attention that cannot take DistTensors."""
    for module in _pretrained_models(model):
        name, _ = compat.attention_of(module)
        if name.removeprefix(PREFIX) not in ("eager", "sdpa"):
            raise UnsupportedError(
                f'The attention "{name}" cannot take DistTensors. Load the model with attn_implementation="sdpa" '
                'or "eager"; Meshwright then runs its own kernels.'
            )


def use_distributed_attention(model: nn.Module) -> None:
    """Switch each part of the model that allows it to our version of the attention that it was loaded with."""
    for module in _pretrained_models(model):
        name, replaceable = compat.attention_of(module)
        if replaceable:
            compat.set_attention(module.config, _registered(name.removeprefix(PREFIX)))


def _pretrained_models(model: nn.Module) -> list[Any]:
    """Return the modules that are a `PreTrainedModel`. There can be none if transformers was never imported."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return [module for module in model.modules() if modeling and isinstance(module, modeling.PreTrainedModel)]


@cache
def _registered(original: str) -> str:
    """Register our attention and mask functions for "eager" or "sdpa" with transformers, and return their name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name, eager = PREFIX + original, original == "eager"
    AttentionInterface.register(name, partial(_attention, eager))
    AttentionMaskInterface.register(name, partial(compact_mask, AttentionMaskInterface()[original], eager))
    return name


def _attention(
    eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, Tensor | None]:
    """Run a layer's attention. Inputs are (batch, heads, seq, dim), and the result is (batch, seq, heads, dim)."""
    weights = eager and given.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", 0))
    if weights or given.get("position_bias") is not None or not isinstance(query, DistTensor):
        from transformers import AttentionInterface

        own = sys.modules[type(module).__module__].eager_attention_forward if eager else AttentionInterface()["sdpa"]
        mask = attention_mask.dense() if isinstance(attention_mask, CompactMask) else attention_mask
        return own(module, query, key, value, mask, **given)
    options = _mask_options(eager, module, attention_mask, query.shape[2], key.shape[2], given.get("is_causal"))
    dropout, scale, sink = given.get("dropout", 0.0), given.get("scaling"), given.get("s_aux")
    scores = {"softmax_scale": scale, "softcap": given.get("softcap"), "dropout_p": dropout}
    causal = options.get("causal", False) and (options["alignment"] == "top-left" or query.shape[2] > 1)
    # A device's padding mask is never found to be all ones, and torch's kernels suit one query better than ours do.
    decodes = query.shape[2] == 1 and not (eager or query.is_cpu) and options.get("alignment") == "bottom-right"
    known = {"causal", "alignment", "attn_mask"} if decodes else {"causal", "alignment"}
    plain = options.keys() <= known and not (causal and options["alignment"] != "top-left")
    if plain and not scores["softcap"] and sink is None:
        mask = options.get("attn_mask")
        out = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous(), None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if not eager or sink is not None or not options.keys() & {"key_padding_mask", "attn_mask"}:
        return ring_attention(q, k, v, learnable_sink=sink, **scores, **options).contiguous(), None
    # Eager attention masks with finfo.min. So a query that should see nothing, such as left padding, sees all keys
    # alike, and the last of those predicts the first token.
    out, lse = ring_attention(q, k, v, return_lse=True, **scores, **options)
    sees_nothing = lse.detach()[:, 0].isneginf().full()
    # Asking a device whether there are any would make the host wait in every layer.
    if not sees_nothing.is_cpu or sees_nothing.any():
        lowest = torch.full((), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
        out = out + ring_attention(q, k, v, query_padding_mask=sees_nothing, attn_mask=lowest, **scores)
    return out.contiguous(), None


def _mask_options(eager: bool, module: Any, mask: Any, queries: int, keys: int, causal: bool | None) -> dict[str, Any]:
    """Return the options of `ring_attention` that mean the same as the mask that a layer has passed."""
    if isinstance(mask, CompactMask) and mask.options and mask.shape[2:] == (queries, keys):
        return mask.options
    if mask is not None:
        return {"attn_mask": mask.dense() if isinstance(mask, CompactMask) else mask}
    causal = getattr(module, "is_causal", True) if causal is None else causal
    return {"causal": bool(causal and not eager and queries > 1), "alignment": "top-left"}
