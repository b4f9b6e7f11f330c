import pytest
import torch


def dense_attention(q, k, v, causal=False, scale=None):
    """The definition, in float64, on (batch, seq, heads, dim). Causal is aligned bottom-right."""
    k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool)
    if causal:
        visible = visible.tril(k.shape[1] - q.shape[1])
    weights = scores.masked_fill(~visible, -1e300).softmax(-1) * visible
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def with_gradients(attention, inputs, grad):
    """The result and the gradients of the inputs, as plain tensors."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attention(*leaves)
    (out * grad).sum().backward()
    return [x.full().detach() if hasattr(x, "full") else x.detach() for x in (out, *(leaf.grad for leaf in leaves))]


def problem(q_len, k_len=None, batch=2, heads=6, kv_heads=2, dim=8, v_dim=None, dtype=torch.float64):
    """[q, k, v] and a gradient for the result."""
    k_len, v_dim = q_len if k_len is None else k_len, v_dim or dim
    shapes = [(q_len, heads, dim), (k_len, kv_heads, dim), (k_len, kv_heads, v_dim), (q_len, heads, v_dim)]
    generator = torch.Generator().manual_seed(0)
    *inputs, grad = (torch.randn(batch, *shape, generator=generator).to(dtype) for shape in shapes)
    return inputs, grad


needs_redispatch = pytest.mark.skipif(
    not hasattr(torch.overrides, "redispatch_function"), reason="this torch cannot catch attention inside its functions"
)
