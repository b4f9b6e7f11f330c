"""Attention problems, and their results by the dense reference. The GPU tests use them where hypothesis is missing."""

from dataclasses import dataclass, field, replace

import torch

import meshwright as mw
from meshwright.attention import flash_attn_func
from meshwright.attention.testing import attention_ref

SEQUENCES = ("q", "k", "v", "qv")


@dataclass
class Problem:
    arguments: dict
    with_lse: bool = False
    learned: tuple = ("q", "k", "v", "qv", "attn_mask", "learnable_sink")
    seeds: list = field(default_factory=list, repr=False)
    """Gradients for the result and the lse."""

    def __post_init__(self):
        q, v = self.arguments["q"], self.arguments["v"]
        generator = torch.Generator().manual_seed(1)
        shapes = (*q.shape[:3], v.shape[3]), (len(q), q.shape[2], q.shape[1])
        self.seeds = [torch.randn(shape, generator=generator).to(q.device) for shape in shapes]

    def __repr__(self):
        shown = {k: tuple(x.shape) if getattr(x, "ndim", 0) > 2 else x for k, x in self.arguments.items()}
        return f"Problem({shown}, with_lse={self.with_lse})"

    def with_constant_bias(self):
        return replace(self, learned=tuple(name for name in self.learned if name != "attn_mask"))

    def solve(self, attention=mw.ring_attention, place=lambda name, x: x, **more):
        """The results and every gradient, by name, as plain tensors. `place` lays out an argument."""
        arguments = {name: place(name, x) if torch.is_tensor(x) else x for name, x in self.arguments.items()}
        leaves = {
            name: arguments[name].detach().requires_grad_()
            for name in self.learned
            if name in arguments and arguments[name].is_floating_point()
        }
        torch.manual_seed(5)
        results = attention(**(arguments | leaves), return_lse=self.with_lse, **more)
        found = dict(zip(("out", "lse"), results if self.with_lse else [results], strict=False))
        loss = sum(
            (x.masked_fill(x.isneginf(), 0) * seed).sum() for x, seed in zip(found.values(), self.seeds, strict=False)
        )
        loss.backward()
        found |= {name: leaf.grad for name, leaf in leaves.items()}
        return {name: (x.full() if isinstance(x, mw.DistTensor) else x).detach() for name, x in found.items()}

    def expected(self, dtype=torch.float64, **more):
        """Under dropout, with the mask that one device reports."""
        if self.arguments.get("dropout_p"):
            torch.manual_seed(5)
            weights = flash_attn_func(**self.arguments, return_attn_probs=True, backend="portable")[2]
            more["dropout_mask"] = ~weights.signbit()

        def reference(return_lse, **arguments):
            out, _, lse = attention_ref(**arguments, return_lse=True)
            return (out, lse) if return_lse else out

        return self.solve(reference, lambda _, x: x.to(dtype) if x.is_floating_point() else x, **more)


def split_as(layout):
    """A `place` for `Problem.solve` that lays out the sequences, and leaves the rest plain."""
    return lambda name, x: mw.distribute(x, layout) if name in SEQUENCES else x


def on_ring(problem, ranks, split="zigzag(cp)", **more):
    place = split_as(mw.Layout(mw.Mesh({"cp": ranks}), f"_, {split}"))
    return mw.simulate(lambda: problem.solve(place=place, **more), ranks)[-1]


def sized(q_len, k_len=None, batch=2, heads=6, kv_heads=2, dim=8, v_dim=None, dtype=torch.float64, **options):
    k_len, generator = q_len if k_len is None else k_len, torch.Generator().manual_seed(0)
    shapes = {"q": (q_len, heads, dim), "k": (k_len, kv_heads, dim), "v": (k_len, kv_heads, v_dim or dim)}
    tensors = {name: torch.randn(batch, *shape, generator=generator).to(dtype) for name, shape in shapes.items()}
    with_lse = options.pop("with_lse", False)
    return Problem(tensors | options, with_lse)
