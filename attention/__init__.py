"""Attention over a sequence that is sharded among ranks, and flash-attn's interface on any device.

Each part imports only those before it: masks/ (which keys a query sees), backends/ (the kernels), context_parallel/
(the ring and Ulysses), argument_checks, attention_call, executor, and then the public functions in api, sdpa, flex/
and flash/. testing/ holds a dense reference.
"""

import meshwright.attention.sdpa  # noqa: F401
from meshwright.attention.api import ring_attention
from meshwright.attention.backends.backend import Backend
from meshwright.attention.backends.registry import register_backend
from meshwright.attention.context_parallel.load_balance import balanced_layout
from meshwright.attention.context_parallel.zigzag import from_zigzag, to_zigzag
from meshwright.attention.flash.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from meshwright.attention.flash.kv_cache import flash_attn_with_kvcache
from meshwright.attention.flash.padding import (
    index_first_axis,
    index_first_axis_residual,
    index_put_first_axis,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from meshwright.base.interception import import_after as _import_after
from meshwright.base.torch_compat import keep_from_compiler as _keep_from_compiler

__all__ = [
    "Backend",
    "balanced_layout",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "from_zigzag",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "register_backend",
    "ring_attention",
    "to_zigzag",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]

for _name in __all__:
    _keep_from_compiler(globals()[_name])
_import_after("torch.nn.attention.flex_attention", "meshwright.attention.flex.functions")
