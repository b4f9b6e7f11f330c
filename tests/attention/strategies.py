"""Hypothesis strategies for attention problems with any options."""

import torch
from hypothesis import strategies as st

from tests.attention.problems import sized


def sometimes(draw, chance=4):
    return draw(st.integers(1, chance)) == chance


@st.composite
def masks(draw, batch, q_len, k_len):
    """Options that say which keys a query sees, except for a dense mask."""
    generator, most = torch.Generator().manual_seed(draw(st.integers(0, 99))), max(q_len, k_len, 1)
    options = {"causal": draw(st.booleans()), "alignment": draw(st.sampled_from(["bottom-right", "top-left"]))}
    if sometimes(draw, 2):
        options["window_size"] = draw(st.tuples(*[st.none() | st.integers(-4, most)] * 2))
        options["sink_token_length"] = draw(st.sampled_from([0, 1, most // 4]))
    if sometimes(draw):
        options["attention_chunk"] = draw(st.integers(1, most))
    if sometimes(draw, 3):
        shape = (*draw(st.sampled_from([(), (batch,)])), draw(st.integers(1, 5)))
        for side, size in (("q", q_len), ("k", k_len)):
            edges = torch.randint(size + 1, shape, generator=generator).sort().values
            edges[..., -1] = size if draw(st.booleans()) else edges[..., -1]
            options[f"cu_seqlens_{side}"] = torch.nn.functional.pad(edges, (1, 0)).int()
        if q_len == k_len and draw(st.booleans()):
            options["cu_seqlens"] = options.pop("cu_seqlens_q")
            del options["cu_seqlens_k"]
    for side, size in (("query", q_len), ("key", k_len)):
        if sometimes(draw):
            ends = torch.arange(size) < torch.randint(size + 1, (batch, 1), generator=generator)
            holes = torch.rand(batch, size, generator=generator) < 0.7
            options[f"{side}_padding_mask"] = [ends, ~ends, holes][draw(st.integers(0, 2))]
    if sometimes(draw, 6):
        options["key_leftpad"] = torch.randint(k_len + 1, (batch,), generator=generator)
    return options


@st.composite
def problems(draw, longest=24, dtype=torch.float64):
    batch, kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    lengths = st.integers(longest // 2, longest) | st.integers(0, longest)
    q_len, heads, v_dim = draw(lengths), kv_heads * group, draw(st.sampled_from([4, 3, 6]))
    k_len = draw(lengths) if sometimes(draw, 3) else q_len
    options, generator = draw(masks(batch, q_len, k_len)), torch.Generator().manual_seed(2)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    shape = [size if draw(st.integers(0, 2)) < 2 else 1 for size in (batch, heads, q_len, k_len)]
    bias = random(*shape[draw(st.sampled_from([0, 0, 1, 2])) :])
    extras = {
        "attn_mask": [bias, bias > -0.5, bias.masked_fill(bias < -0.5, -torch.inf)][draw(st.integers(0, 2))],
        "softmax_scale": 0.7,
        "softcap": 1.5,
        "alibi_slopes": random(*draw(st.sampled_from([(heads,), (batch, heads)]))).abs() / 4,
        "learnable_sink": random(heads),
        "qv": random(batch, q_len, heads, v_dim),
        "dropout_p": 0.3,
        "with_lse": True,
    }
    options |= {name: value for name, value in extras.items() if sometimes(draw, 5)}
    if sometimes(draw, 8):
        options |= {f"{name}_descale": random(batch, kv_heads).abs() for name in "qkv"}
    problem = sized(q_len, k_len, batch, heads, kv_heads, 4, v_dim, dtype, **options)
    return problem if draw(st.booleans()) else problem.with_constant_bias()
