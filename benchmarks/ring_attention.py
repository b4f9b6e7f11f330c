"""Ring attention against perfect scaling of torch's fused kernel, masks against causal, and memory against length."""

import os
import resource
from functools import partial

import torch
from torch.nn import functional as F

import meshwright as mw
from benchmarks.timing import race
from meshwright.attention import balanced_layout

RANKS, TOKENS, HEADS, KV_HEADS, DIM = 2, 8192, 9, 3, 64
MESH = mw.Mesh({"cp": RANKS})
WINDOW = {"causal": True, "window_size": (512, 0)}
DOCUMENTS = {"causal": True, "cu_seqlens": torch.arange(9) * (TOKENS // 8)}
UNEVEN = {"causal": True, "cu_seqlens": torch.tensor([0, 301, 1700, 2011, 3500, 5555, 6000, 7313, TOKENS])}
SCALING = [
    ("causal, zigzag", True, "zigzag(cp)"),
    ("causal, contiguous", True, "cp"),
    ("full, contiguous", False, "cp"),
]
MASKS = [("512 window", WINDOW), ("8 equal documents", DOCUMENTS), ("8 uneven documents", UNEVEN)]


def fused(q, k, v, causal):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)


def forward_and_backward(attention, q, k, v, grad, **mask):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    attention(*inputs, **mask).backward(grad)


def on_ring(layout, tokens=TOKENS, **mask):
    shards = [mw.randn(1, tokens, heads, DIM, layout=layout) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return partial(forward_and_backward, mw.ring_attention, *shards, **mask)


def scaling(causal, split):
    whole = [torch.randn(1, TOKENS, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    # All ranks run the one-device call at once, so that both sides meet the same contention for the machine.
    alone = partial(forward_and_backward, fused, *whole, causal=causal)
    ring = on_ring(mw.Layout(MESH, f"_, {split}"), causal=causal, strategy="ring")
    return race([ring, alone], repeats=15 if "zigzag" in split else 5)


def speeds():
    zigzag = mw.Layout(MESH, "_, zigzag(cp)")
    masked = [
        on_ring(layout, **mask) for _, mask in MASKS for layout in (zigzag, balanced_layout(MESH, "cp", TOKENS, **mask))
    ]
    return [scaling(*case[1:]) for case in SCALING], race([on_ring(zigzag, causal=True), *masked], repeats=5)


def peak_bytes(tokens):
    """The growth of the process's peak memory, inputs and gradients included, over that of a tiny call."""
    layout, peaks = mw.Layout(MESH, "_, zigzag(cp)"), []
    for size in (64, tokens):
        on_ring(layout, size, **WINDOW)()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    return peaks[1] - peaks[0]


if __name__ == "__main__":
    print(f"Ring attention, forward and backward, {TOKENS} tokens on {RANKS} ranks: share of perfect scaling")
    shares, (causal, *masked) = mw.launch(speeds, RANKS)[0]
    for (name, *_), (ring, alone) in zip(SCALING, shares, strict=True):
        print(f"  {name}: {alone / RANKS / ring:.0%} (ring {ring:.2f} s, one device {alone:.2f} s)")
    print(f"Times as fast as causal ({causal:.2f} s)")
    for (name, _), zigzag, balanced in zip(MASKS, masked[::2], masked[1::2], strict=True):
        print(f"  {name}: {causal / zigzag:.1f}x in zigzag, {causal / balanced:.1f}x in the balanced layout")
    print("Peak memory of the fuller rank, under the window")
    # Freed blocks go back to the system at once, so the peak is that of live memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for tokens in (TOKENS, 10 * TOKENS):
        most = max(mw.launch(peak_bytes, RANKS, tokens))
        print(f"  {tokens} tokens: {most / 2**20:.0f} MiB, {most * RANKS / tokens / 1024:.1f} KiB per token of its own")
