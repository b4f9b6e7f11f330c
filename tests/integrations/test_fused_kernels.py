"""Recurrent layers run their kernels on plain local shards, by batch and heads, and give one process's result."""

import copy
import importlib
import sys
import types
from functools import cache
from math import prod

import pytest
import torch
from torch import nn

import meshwright as mw
from benchmarks.model_sweep.batches import TYPES, build
from benchmarks.model_sweep.step import difference, run_step
from tests.parallel.training import whole

SCANS = {
    "qwen3_next": "torch_chunk_gated_delta_rule",
    "kimi_linear": "chunk_kimi_delta_attention",
    "mamba2": "mamba2_chunk_scan",
    "jamba": "mamba_selective_scan",
    "lfm2": "causal_conv1d_fn",
}
MESHES = [{"cp": 3}, {"fsdp": 2, "cp": 2, "tp": 2}, {"tp": 3}, {"fsdp": 4}, {"cp": 5}]
"""Some ranks of these get no row or no head, and some more ranks than key groups."""


@cache
def _built(kind):
    return build(kind)[0]


def model_of(kind):
    if kind not in TYPES:
        pytest.skip(f"This version of transformers has no {kind}.")
    return copy.deepcopy(_built(kind))


def padded():
    ids = torch.randint(32, 100, (3, 11), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(11) >= torch.tensor([[0], [3], [1]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(model, sizes, batch):
    return run_step(mw.parallelize(model, mw.Mesh(sizes)), batch, whole, counts=False).tensors


def compare(model, sizes, batch):
    found = mw.simulate(step, prod(sizes.values()), model, sizes, batch)
    assert difference(found[-1], run_step(model, batch).tensors) is None


def as_if_fused(monkeypatch, kind):
    """Make a model's kernels refuse what fused ones refuse, and return the list of the shapes that they get."""
    home, seen = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), []

    def fused(kernel, name):
        def call(*args, **kwargs):
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            assert all(x.numel() and not isinstance(x, mw.DistTensor) for x in tensors)
            seen.extend([tuple(args[0].shape)] * (name == SCANS[kind]))
            return kernel(*args, **kwargs)

        return call

    for name in [x for x in vars(home) if x.endswith(("_update", "delta_rule", "delta_attention", "_fn", "_scan"))]:
        monkeypatch.setattr(home, name, fused(getattr(home, name), name))
    return seen


QUICK = [("qwen3_next", MESHES[0]), ("mamba2", MESHES[4])]
SLOW = [("kimi_linear", MESHES[3]), ("jamba", MESHES[1])]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        pytest.param(*x, marks=[] if x in QUICK else pytest.mark.slow if x in SLOW else pytest.mark.long)
        for x in ((kind, sizes) for kind in SCANS for sizes in MESHES)
    ],
    ids=str,
)
def test_a_step_equals_one_process(kind, sizes, monkeypatch):
    model = model_of(kind)
    as_if_fused(monkeypatch, kind)
    compare(model, sizes, padded() | ({"use_cache": False} if "tp" in sizes else {}))


def test_cp_runs_the_whole_sequence_for_a_share_of_the_heads_between_two_all_to_alls(monkeypatch):
    model, seen = model_of("qwen3_next"), as_if_fused(monkeypatch, "qwen3_next")

    def program(model):
        mw.parallelize(model, mw.Mesh({"cp": 2}))
        with mw.trace() as trace:
            model(**padded())
        return [(x.shape, str(x.dst)) for x in trace.events if x.operator == SCANS["qwen3_next"]]

    moves = mw.simulate(program, 2, model)[0]
    assert seen == [(3, 11, 1, 8)] * 2
    assert {layout for _, layout in moves[:-1]} == {"_, _, cp"} and moves[-1] == ((3, 11, 4, 8), "_, zigzag(cp)")


@pytest.mark.parametrize(
    "kind", [kind if kind == "mamba2" else pytest.param(kind, marks=pytest.mark.long) for kind in SCANS]
)
@pytest.mark.parametrize("sizes", [{"cp": 2, "tp": 2}, pytest.param({"fsdp": 4}, marks=pytest.mark.long)], ids=str)
def test_generate_updates_the_states(kind, sizes, monkeypatch):
    model, inputs = model_of(kind).eval(), {name: x for name, x in padded().items() if name != "labels"}
    as_if_fused(monkeypatch, kind)

    def logits(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**inputs, **options).logits)

    found = mw.simulate(lambda m: logits(mw.parallelize(m, mw.Mesh(sizes))), 4, model)
    torch.testing.assert_close(found[-1], logits(model), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=pytest.mark.slow if x == "mamba2" else pytest.mark.long) for x in SCANS]
)
def test_a_compiled_layer_is_one_graph_that_replays(kind):
    model, batch = model_of(kind), padded() | {"use_cache": False}

    def third_step(model):
        mw.parallelize(model, mw.Mesh({"cp": 2}), recompute=True, compile={"backend": "eager"})
        for _ in range(3):
            model.zero_grad()
            found = run_step(model, batch, whole, counts=False)
        return found.tensors

    assert difference(mw.simulate(third_step, 2, model)[1], run_step(model, batch).tensors) is None


def test_real_processes(four_processes):
    model = model_of("qwen3_next")
    found = four_processes(step, model, {"cp": 2, "tp": 2}, padded())
    assert difference(found[3], run_step(model, padded()).tensors) is None


OWN_MODEL = """
from torch import nn
from fla import chunk_gated_delta_rule

class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(5, 3 * 8)

    def forward(self, x, **options):
        q, k, v, g = self.inner(x).unflatten(-1, (3, 4, 2)).unbind(3)
        return chunk_gated_delta_rule(q=q, k=k, v=v, g=g[..., 0], beta=g[..., 1], **options)
"""


@pytest.fixture
def mixer(monkeypatch):
    """A hand-written layer that imports a kernel. A running sum over packed sequences stands in for that kernel."""

    def chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=None, unheard_of=None):
        assert type(q) is torch.Tensor
        terms = (q * k).sum(-1, keepdim=True) * v * (g * beta)[..., None]
        sums = [part.cumsum(1) for part in terms.tensor_split(cu_seqlens[1:-1], 1)]
        return torch.cat(sums, 1), torch.cat([part[:, -1] for part in sums])

    package, home = types.ModuleType("fla"), types.ModuleType("own_model")
    package.chunk_gated_delta_rule, chunk_gated_delta_rule.__module__ = chunk_gated_delta_rule, "fla.ops"
    for module in (package, home):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(OWN_MODEL, vars(home))
    return home.Mixer


def test_a_kernel_that_a_model_imports_itself_gets_packed_sequences_whole(mixer):
    x, offsets = torch.randn(1, 9, 5), torch.tensor([0, 2, 3, 9])

    def program(sizes=None):
        model = mw.parallelize(mixer(), mw.Mesh(sizes)) if sizes else mixer()
        out, states = model(x, cu_seqlens=offsets)
        (out.sum() + states.square().sum()).backward()
        if sizes:
            with pytest.raises(mw.UnsupportedError, match="argument unheard_of of chunk_gated_delta_rule"):
                model(x, cu_seqlens=offsets, unheard_of=x)
        return [whole(y) for y in (out, states, model.inner.weight.grad)]

    torch.testing.assert_close(mw.simulate(program, 4, {"fsdp": 2, "cp": 2})[3], mw.simulate(program, 1)[0])


def test_a_packed_convolution_gets_whole_sequences_with_their_channels_last(monkeypatch):
    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None):
        assert type(x) is torch.Tensor and x.stride(1) == 1  # As the real kernel demands with seq_idx.
        earlier = x.roll(1, 2) * (seq_idx.roll(1, 1) == seq_idx)[:, None]
        return weight[:, :1] * earlier + weight[:, 1:] * x

    class Conv(nn.Linear):
        def forward(self, x):
            return home.causal_conv1d_fn(x.transpose(1, 2), self.weight, seq_idx=documents)

    home, x, documents = types.ModuleType("own_conv"), torch.randn(2, 7, 5), torch.arange(14).view(2, 7) // 3
    home.causal_conv1d_fn, causal_conv1d_fn.__module__, Conv.__module__ = causal_conv1d_fn, "causal_conv1d", "own_conv"
    monkeypatch.setitem(sys.modules, "own_conv", home)

    def program(sizes=None):
        model = mw.parallelize(Conv(2, 5), mw.Mesh(sizes)) if sizes else Conv(2, 5)
        (out := model(x)).square().sum().backward()
        return whole(out), whole(model.weight.grad)

    torch.testing.assert_close(mw.simulate(program, 4, {"fsdp": 2, "cp": 2})[3], mw.simulate(program, 1)[0])


def test_a_function_of_the_users_that_has_a_kernels_name_is_left_alone():
    layer = type("Layer", (nn.Linear,), {"__module__": __name__})
    mw.simulate(lambda: mw.parallelize(layer(2, 2), mw.Mesh({"cp": 1})) and None, 1)
    assert not hasattr(causal_conv1d_fn, "__wrapped__")


def causal_conv1d_fn():
    pass
