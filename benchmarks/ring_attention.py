"""Ring attention against perfect scaling: torch's fused kernel on the whole sequence, divided by the ranks."""

from functools import partial

import torch
from torch.nn import functional as F

import meshwright as mw
from benchmarks.timing import race

RANKS, TOKENS, HEADS, KV_HEADS, DIM = 2, 8192, 9, 3, 64
CASES = [("causal, zigzag", True, "zigzag(cp)"), ("causal, contiguous", True, "cp"), ("full, contiguous", False, "cp")]


def fused(q, k, v, causal):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)


def forward_and_backward(attention, q, k, v, grad, causal):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    attention(*inputs, causal=causal).backward(grad)


def measure():
    whole = [torch.randn(1, TOKENS, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    results = []
    for _, causal, split in CASES:
        pieces = [mw.distribute(x, mw.Layout(mw.Mesh({"cp": RANKS}), f"_, {split}")) for x in whole]
        # All ranks run the one-device call at once, so that both sides meet the same contention for the machine.
        contenders = [(mw.ring_attention, *pieces), (fused, *whole)]
        results.append(race([partial(forward_and_backward, *call, causal) for call in contenders], repeats=5))
    return results


if __name__ == "__main__":
    print(f"Ring attention, forward and backward, {TOKENS} tokens on {RANKS} ranks: share of perfect scaling")
    for (name, *_), (ring, alone) in zip(CASES, mw.launch(measure, RANKS)[0], strict=True):
        print(f"  {name}: {alone / RANKS / ring:.0%} (ring {ring:.2f} s, one device {alone:.2f} s)")
