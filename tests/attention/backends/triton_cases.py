"""The problems that the Triton kernels must solve, under the interpreter and on a GPU, and the standard they meet."""

import torch
from torch.testing import assert_close

from tests.attention.problems import sized

FLOAT32_ONLY = ("huge bias", "bias of all keys")
"""16 bits give these no yardstick: the first overflows there, and the second's gradient cancels to almost nothing."""


def options(tokens):
    """Each option by itself, for a batch of 2 with 2 heads."""
    generator, index = torch.Generator().manual_seed(3), torch.arange(tokens)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    holes = torch.stack([(index % 7 > 0) | (index > 20), (index < 20) | (index > tokens - 3)])
    lowest = torch.zeros(tokens).masked_fill(index < tokens // 2 + 3, torch.finfo(torch.float32).min)
    return {
        "full": {},
        "causal": {"causal": True},
        "more keys": {"causal": True, "k_len": tokens + 9},
        "more queries": {"causal": True, "k_len": tokens - 9, "with_lse": True},
        "top-left": {"causal": True, "k_len": tokens + 9, "alignment": "top-left"},
        "window": {"window_size": (tokens // 3, 2)},
        "sink tokens": {"window_size": (5, 0), "sink_token_length": 3},
        "chunks": {"attention_chunk": tokens // 2 + 1},
        "documents": {"cu_seqlens": [[0, 5, 5, tokens - 2], [0, 9, tokens - 9, tokens]]},
        "padding": {"query_padding_mask": holes.flip(0), "key_padding_mask": holes},
        "left padding": {"causal": True, "key_leftpad": torch.tensor([0, 11])},
        "scale": {"softmax_scale": -0.2, "causal": True},
        "softcap": {"softcap": 1.5},
        "large softcap": {"softcap": 1e4},
        "alibi": {"alibi_slopes": random(2, 2).abs() / 8},
        "bias": {"attn_mask": random(2, 2, tokens, tokens).mT},
        "bias of all heads": {"attn_mask": random(tokens, tokens)},
        "bias of all queries": {"attn_mask": random(2, 1, 1, tokens)},
        "bias of all keys": {"attn_mask": random(2, tokens, 1), "with_lse": True},
        "bool bias": {"attn_mask": (random(tokens, tokens) > 0) & (index != 4)[:, None]},
        "huge bias": {"attn_mask": lowest, "causal": True},
        "dropout": {"dropout_p": 0.3},
        "learnable sink": {"learnable_sink": random(2), "with_lse": True},
        "qv": {"qv": random(2, tokens, 2, 16)},
        "descale": {f"{name}_descale": random(2, 1).abs() for name in "qkv"},
        "value dim": {"dim": 20, "v_dim": 7},
        "ungrouped": {"kv_heads": 2},
    }


def case(*names, tokens=70, dtype=torch.float32, device="cpu", **more):
    """The problem with these options together."""
    chosen = {"heads": 2, "kv_heads": 1, "dim": 16}
    for name in names:
        chosen |= options(tokens)[name]
    if "qv" in chosen:
        chosen["qv"] = chosen["qv"].to(dtype)
    return moved(sized(tokens, dtype=dtype, **chosen | more), device)


def moved(problem, device):
    problem.arguments = {name: x.to(device) if torch.is_tensor(x) else x for name, x in problem.arguments.items()}
    problem.seeds = [x.to(device) for x in problem.seeds]
    return problem


def assert_solved(found, problem):
    """float32 meets torch's tolerance. 16 bits err at most twice as much as dense attention does in them."""
    dtype, exact = problem.arguments["q"].dtype, problem.expected()
    assert found.keys() == exact.keys()
    if dtype == torch.float32:
        assert_close(found, {name: x.float() for name, x in exact.items()})
        return
    dense = problem.expected(dtype, upcast=False)
    for name, x in exact.items():
        assert torch.equal(found[name].isneginf(), x.isneginf()), name
        ours, theirs = ((y[name] - x).masked_fill(x.isneginf(), 0).norm() for y in (found, dense))
        assert ours <= 2 * theirs, name
