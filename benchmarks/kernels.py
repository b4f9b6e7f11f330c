"""TFLOP/s of attention on one GPU: backend="auto" beside cuDNN, torch's flash kernel, Triton and FlexAttention.

Only visible pairs count as work, and backward counts as 2.5 times forward, whatever a kernel recomputes. Each line is
printed when it is known, and FlexAttention, which takes long to compile, comes last.

The targets are 0.9 times the best on causal masks, and more than FlexAttention on windows and documents.
"""

import argparse
import sys
from functools import partial

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import meshwright as mw

TORCH_KERNELS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def masks(tokens, device):
    """For each, Meshwright's options, and FlexAttention's rule."""
    window, edges = tokens // 16, torch.tensor([0, 1, 6, 7, 13, 21, 23, 28, 32]) * tokens // 32
    document = torch.repeat_interleave(edges.diff()).to(device)

    def same_document(b, h, q, k):
        return (k <= q) & (document[q] == document[k])

    return {
        "causal": ({"causal": True}, lambda b, h, q, k: k <= q),
        "full": ({}, lambda b, h, q, k: q + k >= 0),
        "window": ({"window_size": (window, 0)}, lambda b, h, q, k: (k <= q) & (q - k <= window)),
        "documents": ({"causal": True, "cu_seqlens": edges}, same_document),
        "documents on the GPU": ({"causal": True, "cu_seqlens": edges.to(device)}, same_document),
    }


def heads_first(attention, **options):
    return lambda *inputs: attention(*(x.transpose(1, 2) for x in inputs), **options, enable_gqa=True).transpose(1, 2)


def with_kernel(kernel, causal, *inputs):
    with sdpa_kernel(kernel):
        return heads_first(F.scaled_dot_product_attention, is_causal=causal)(*inputs)


def kernels(mask, options, rule, tokens, device):
    found = {"auto": partial(mw.ring_attention, **options)}
    if mask in ("causal", "full"):
        found |= {name: partial(with_kernel, kernel, mask == "causal") for name, kernel in TORCH_KERNELS.items()}
    return found | {"Triton": partial(mw.ring_attention, **options, backend="triton")}


def flex(mask, options, rule, tokens, device):
    if mask not in ("causal", "window", "documents"):
        return {}
    # Otherwise the compiler stops at its limit of variants, and FlexAttention silently runs uncompiled.
    torch.compiler.reset()
    blocks = create_block_mask(rule, None, None, tokens, tokens, device)
    return {"Flex": heads_first(torch.compile(flex_attention, dynamic=False), block_mask=blocks)}


def seconds(run):
    from triton.testing import do_bench

    return do_bench(run, warmup=100, rep=500, return_mode="median") / 1e3


def rates(attention, inputs, grad, flops):
    """Forward alone, and forward with backward."""
    both = seconds(lambda: torch.autograd.grad(attention(*inputs), inputs, grad))
    return flops / seconds(lambda: attention(*inputs)) / 1e12, 3.5 * flops / both / 1e12


def compare(contenders, sizes, dim, device, auto):
    """`auto` collects the rates of backend="auto", which each later line is compared with."""
    q, k, v, grad = (
        torch.randn(sizes.batch, sizes.tokens, heads, dim, dtype=torch.bfloat16, device=device)
        for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads)
    )
    inputs, index = [x.requires_grad_() for x in (q, k, v)], torch.arange(sizes.tokens, device=device)
    for mask, (options, rule) in masks(sizes.tokens, device).items():
        pairs = sum(int(rule(0, 0, rows[:, None], index).sum()) for rows in index.split(1024))
        for name, attention in contenders(mask, options, rule, sizes.tokens, device).items():
            label = f"{dim:>8}  {mask:<22}{name:<8}"
            try:
                found = rates(attention, inputs, grad, 4 * pairs * dim * sizes.batch * sizes.heads)
            except RuntimeError as error:
                if name in ("auto", "Triton"):
                    raise
                print(f"{label}did not run: {error!r:.100}", flush=True)
                continue
            ratios = (x / y for x, y in zip(auto.setdefault((dim, mask), found), found, strict=True))
            print(label + "".join(f"{x:>10.0f}" for x in found) + "".join(f"{x:>9.2f}x" for x in ratios), flush=True)


def report(sizes, device):
    print(f"{'':<40}{'TFLOP/s':>20}{'auto over this':>20}")
    print(f"Head dim  {'Mask':<22}{'Kernel':<8}" + f"{'Forward':>10}{'Both':>10}" * 2, flush=True)
    auto = {}
    for contenders in (kernels, flex):
        for dim in sizes.dims:
            compare(contenders, sizes, dim, device, auto)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--batch": 2, "--tokens": 16384, "--heads": 32, "--kv-heads": 8}.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--dims", type=int, nargs="+", default=[128, 64])
    sizes = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch sees none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16, {vars(sizes)}")
    report(sizes, "cuda")
