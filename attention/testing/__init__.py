"""For testing attention kernels: a dense reference, its masks, and padded inputs, with flash-attn's signatures.

The reference and the masks import nothing from the rest of `meshwright.attention`, so they can judge it.
"""

from meshwright.attention.flash.padding import index_first_axis, index_put_first_axis, pad_input, unpad_input
from meshwright.attention.testing.inputs import generate_qkv, generate_random_padding_mask
from meshwright.attention.testing.masks import construct_chunk_mask, construct_local_mask
from meshwright.attention.testing.reference import attention_ref

__all__ = [
    "attention_ref",
    "construct_chunk_mask",
    "construct_local_mask",
    "generate_qkv",
    "generate_random_padding_mask",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
]
