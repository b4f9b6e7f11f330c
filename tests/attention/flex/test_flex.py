"""torch's `flex_attention` on DistTensors, against softmax attention that is written out on one device."""

import inspect
from math import prod

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import meshwright as mw

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
long = pytest.mark.long


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def cpu_backward(monkeypatch):
    """torch refuses gradients on the CPU, although its unfused implementation computes them as on a GPU."""
    monkeypatch.setattr(flex_module, "_validate_device", lambda *_: None)


def mods(slopes, table, documents):
    def score_mod(score, b, h, q, k):
        return torch.tanh(score) + slopes[h] * (k - q) + table[b, q] * k

    def mask_mod(b, h, q, k):
        return (k <= q + h) & (documents[b, q] == documents[b, k])

    return score_mod, mask_mod


def problem(batch=3, heads=4, kv_heads=2, length=11, dtype=torch.float64):
    q, k, v = (torch.randn(batch, n, length, 16, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    extras = torch.rand(heads, dtype=dtype) / 9, torch.randn(batch, length, dtype=dtype) / 9
    return [q, k, v, *extras], torch.randint(0, 8, (batch, length)).eq(0).cumsum(1)


def written_out(q, k, v, score_mod, mask_mod):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / 4
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *places).masked_fill(~mask_mod(*places), -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def with_gradients(out, lse, leaves):
    grads = torch.autograd.grad(out.sin().sum() + lse.cos().sum(), leaves) if out.requires_grad else ()
    return [x.full() if isinstance(x, mw.DistTensor) else x for x in (out, lse, *grads)]


def expected(tensors, documents, trains=True):
    leaves = [x.clone().requires_grad_(trains) for x in tensors]
    return with_gradients(*written_out(*leaves[:3], *mods(*leaves[3:], documents)), leaves)


def attend(q, k, v, slopes, table, documents, function=flex_attention, mask=None):
    score_mod, mask_mod = mods(slopes, table, documents)
    mask = mask or create_block_mask(mask_mod, *q.shape[:3], k.shape[2], "cpu", BLOCK_SIZE=4)
    out, aux = function(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def on_a_mesh(sizes, notation, tensors, documents, trains=True, function=attend):
    """The slopes stay plain, and the table and the documents are DistTensors."""
    layout = mw.Layout(mw.Mesh(sizes), notation)
    rows = mw.Layout(layout.mesh, f"_, {list(sizes)[-1]}")
    leaves = [*(mw.distribute(x, layout) for x in tensors[:3]), tensors[3].clone(), mw.distribute(tensors[4], rows)]
    with mw.trace() as trace:
        out, lse = function(*(x.requires_grad_(trains) for x in leaves), mw.distribute(documents, rows))
    assert out.layout == leaves[0].layout
    gathered = [x for x in trace.events if len(x.shape or ()) == 4 and x.dst.replicated_axes]
    return with_gradients(out, lse, leaves), bool(gathered)


@pytest.mark.parametrize(
    ("sizes", "notation", "shape", "gathers_keys"),
    [
        ({"cp": 2}, "_, _, zigzag(cp)", {"heads": 3, "kv_heads": 1, "length": 12}, True),
        pytest.param({"dp": 2, "cp": 2}, "dp, _, zigzag(cp)", {"batch": 4}, False, marks=long),
        pytest.param({"dp": 2, "tp": 2}, "dp, tp", {}, False, marks=long),
        pytest.param({"tp": 3}, "_, tp", {}, False, marks=long),
        pytest.param({"dp": 4}, "dp", {}, False, marks=long),
        pytest.param({"cp": 4}, "_, _, cp", {}, False, marks=long),
        pytest.param({"cp": 4}, "_, _, zigzag(cp)", {"heads": 2}, True, marks=long),
        pytest.param({"cp": 3}, "_, _, cp", {"length": 2}, True, marks=long),
    ],
)
def test_results_and_gradients(cpu_backward, sizes, notation, shape, gathers_keys):
    tensors, documents = problem(**shape)
    for found, gathered in mw.simulate(on_a_mesh, prod(sizes.values()), sizes, notation, tensors, documents):
        torch.testing.assert_close(found, expected(tensors, documents))
        assert gathered == gathers_keys


@long
def test_in_real_processes(four_processes):
    tensors, documents = problem(heads=2)
    found = four_processes(on_a_mesh, {"cp": 4}, "_, _, zigzag(cp)", tensors, documents, False)
    torch.testing.assert_close(found[3][0], expected(tensors, documents, False))


@pytest.mark.parametrize(
    "whole_function", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=long)]
)
def test_under_torch_compile(cpu_backward, whole_function):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    def function(*args):
        if whole_function:
            return torch.compile(attend, backend=backend)(*args)
        return attend(*args, function=torch.compile(flex_attention, backend=backend))

    tensors, documents = problem(heads=3, kv_heads=1, length=12)
    found = mw.simulate(on_a_mesh, 2, {"cp": 2}, "_, _, zigzag(cp)", tensors, documents, True, function)
    torch.testing.assert_close(found[1][0], expected(tensors, documents))
    assert any("higher_order.flex_attention" in code for code in graphs)


@long
@pytest.mark.parametrize(("notation", "heads"), [("_, _, zigzag(cp)", 1), ("_, _, zigzag(cp)", 2)])
def test_the_fused_kernel_sees_only_the_listed_blocks(notation, heads):
    q, k, v = torch.randn(3, 1, heads, 300, 16)
    counts, columns = torch.tensor([[[1, 2, 1]]]).int(), torch.tensor([[[[0, 1, 2], [0, 1, 2], [2, 0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, columns, mask_mod=lambda b, h, q, k: k <= q, seq_lengths=(300, 300))

    def score_mod(score, b, h, q, k):
        return score + (h + 1) * (k - q) / 100

    def program():
        shards = (mw.distribute(x, mw.Layout(mw.Mesh({"cp": 2}), notation)) for x in (q, k, v))
        return torch.compile(flex_attention, dynamic=False)(*shards, score_mod, mask).full()

    out, _ = written_out(q, k, v, score_mod, lambda b, h, q, k: (k <= q) & ((q < 256) | (k >= 256)))
    torch.testing.assert_close(mw.simulate(program, 2)[0], out)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.slopes = nn.Linear(32, 96), nn.Parameter(torch.rand(2))

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        out = flex_attention(q, k, v, lambda s, b, h, q, k: s + self.slopes[h] * (k - q), mask)
        return x + out.transpose(1, 2).flatten(2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, x.shape[1], x.shape[1], "cpu")
        for block in self.blocks:
            x = block(x, mask)
        return x


@long
@pytest.mark.filterwarnings("error:.*eagerly")
@pytest.mark.parametrize(
    "options", [{}, {"recompute": True}, {"recompute": "selective"}, {"compile": {"backend": "aot_eager"}}]
)
def test_in_a_parallelized_model(cpu_backward, options):
    def program(model, wraps):
        model = mw.parallelize(model, mw.Mesh({"fsdp": 2, "cp": 2}), **options) if wraps else model
        for x in batches:
            model(x).square().mean().backward()
        return [x.grad.full() if wraps else x.grad for x in model.parameters()]

    model, batches = Net(), torch.randn(3, 2, 9, 32)
    torch.testing.assert_close(mw.simulate(program, 4, model, True)[0], program(model, False))


def test_bad_calls_raise_on_every_rank():
    def program():
        layout = mw.Layout(mw.Mesh({"cp": 3}), "_, _, cp")
        q, k = (mw.randn(1, heads, 2, 16, layout=layout) for heads in (2, 1))
        with pytest.raises(mw.LayoutError, match="enable_gqa"):
            flex_attention(q, k, k)
        with pytest.raises(mw.LayoutError, match="block_mask is for the whole tensors"):
            flex_attention(q, q, q, block_mask=create_block_mask(lambda b, h, q, k: k <= q, 1, 1, 1, 2, "cpu"))
        with pytest.raises(mw.UnsupportedError, match="must trace"):
            flex_attention(q, q, q, lambda s, b, h, q, k: s if q > k else -s)
        with pytest.raises(NotImplementedError, match="backward on CPU"):
            flex_attention(q.requires_grad_(), q, q)

    mw.simulate(program, 3)


@long
def test_plain_tensors_are_left_to_torch():
    assert list(inspect.signature(flex_attention).parameters)[:4] == ["query", "key", "value", "score_mod"]
    tensors, documents = problem()
    found = torch.compile(attend, backend="eager", fullgraph=True)(*tensors, documents)
    torch.testing.assert_close(list(found), expected(tensors, documents, False))
