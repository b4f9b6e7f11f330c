"""`fused_loss=True` gives the loss and gradients of plain torch, or an error, and never makes whole logits."""

import copy
from math import prod

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from benchmarks.model_sweep.batches import TYPES
from benchmarks.model_sweep.measure import on_one_device
from benchmarks.model_sweep.step import difference
from meshwright.parallel.fused_loss import cross_entropy
from tests.parallel.families import assert_same_step, batch_for, build
from tests.parallel.training import gradients, whole

CLASSES = 11


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_TILE", (7, 4))


class Net(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(CLASSES, 6), nn.Linear(6, CLASSES), loss
        self.register_buffer("offsets", torch.linspace(-1, 1, CLASSES)[None])

    def forward(self, ids, targets=None):
        logits = self.head(self.table(ids).tanh())
        return logits, None if targets is None else self.loss(self, logits, targets)


def flat(logits, targets, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), **options)


def with_a_scale_that_changes(_, x, y):
    x = (torch.tensor(3.0) * x + (shift := torch.tensor(0.5))).tanh()
    shift += 1
    return flat(x, y)


def with_a_write_to_the_input(net, _, y):
    x = net.head(hidden := net.table(y.clamp(min=0)))
    hidden.mul_(2)
    return flat(x, y)


def under_a_checkpoint(_, x, y):
    def caught():  # torch 2.11 leaves its hooks on if an error passes through a checkpoint.
        with pytest.raises(mw.UnsupportedError) as error:
            flat(x, y)
        return error.value

    raise checkpoint(caught, use_reentrant=False)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: -grad)


LOSSES = {
    "asks_for_requires_grad": lambda _, x, y: flat(x, y) * (1 + x.requires_grad),
    "changing_scale": with_a_scale_that_changes,
    "masked_classes": lambda net, x, y: flat(x + (net.offsets < 0).double().log(), y.clamp(max=4)),
    "copy_and_metric": lambda _, x, y: flat(x.to(x.dtype, copy=True).mul_(2), y) * torch.no_grad()(flat)(x, y),
    "shifted": lambda _, x, y: flat(x[..., :-1, :].contiguous().float(), y[:, 1:].contiguous()),
    "softcap_and_scales": lambda _, x, y: flat((2 * torch.tanh(x / 0.7)).mul_(3) - 1, y, reduction="sum") / 5,
    "smoothed": lambda _, x, y: nn.CrossEntropyLoss(label_smoothing=0.2)(x.transpose(1, 2), y),
    "weighted": lambda net, x, y: flat(x, y, weight=net.offsets[0] + 2),
    "per_token": lambda _, x, y: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none").square().sum(),
    "added_bias": lambda net, x, y: flat(x + net.offsets, y),
    "padded_vocabulary": lambda _, x, y: flat(x[..., :9].contiguous(), y.clamp(max=8), ignore_index=-100),
    "selected_tokens": lambda _, x, y: F.cross_entropy(x[y > 0], y[y > 0]) + F.cross_entropy(x[:, -1], y[:, -1]),
    "nothing_counts": lambda _, x, y: flat(x, y * 0 + 3, ignore_index=3, reduction="sum"),
}
REFUSED = {
    "pass through no_grad": lambda _, x, y: flat(torch.no_grad()(x.mul)(2), y),
    "an autograd function": lambda _, x, y: flat(Reversed.apply(x), y),
    "writes to its head's input": with_a_write_to_the_input,
    "needs the logits for add": lambda _, x, y: flat(torch.add(torch.tensor(1.0), x, alpha=2), y),
    "create_graph": lambda net, x, y: torch.autograd.grad(flat(x, y), net.table.weight, create_graph=True)[0].sum(),
    "under activation checkpointing": under_a_checkpoint,
    "needs the logits for logsumexp": lambda _, x, y: flat(x, y) + x.logsumexp(-1).mean(),
    "needs the logits for mul": lambda net, x, y: flat(x * net.head.bias, y),
    "needs the logits for _log_softmax": lambda _, x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()),
    "needs the logits for mul_": lambda _, x, y: (x[:, :2].mul_(2), flat(x, y))[1],
    "probabilities": lambda _, x, y: F.cross_entropy(x[0], torch.rand(5, CLASSES)),
    "not over the head's outputs": lambda _, x, y: F.cross_entropy(x, torch.zeros(3, CLASSES).long()),
    "does not call its head and pass": lambda net, x, y: net.table.weight.sum(),
}


def tokens():
    ids, targets = torch.randint(CLASSES, (2, 3, 5), generator=torch.Generator().manual_seed(2))
    targets[0, :3] = -100
    return ids, targets


def own_step(model, sizes=None, **options):
    model = mw.parallelize(model, mw.Mesh(sizes), fused_loss=True, **options) if sizes else model
    logits, loss = model(*tokens())
    assert (logits is None) == bool(sizes)
    loss.backward()
    return {"loss": whole(loss.detach()), **gradients(model)}


@pytest.mark.filterwarnings("ignore:aten.index_put")  # For the hidden states that a mask has selected.
@pytest.mark.parametrize("sizes", [{"tp": 3}, {"fsdp": 2, "cp": 2}], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_a_hand_written_loss(name, sizes):
    model = Net(LOSSES[name]).double()
    found = mw.simulate(lambda: own_step(copy.deepcopy(model), sizes), prod(sizes.values()))
    torch.testing.assert_close(found[-1], own_step(model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reason", REFUSED)
def test_any_other_loss_is_an_error(reason):
    with pytest.raises(mw.UnsupportedError, match=f"fused_loss=True cannot reproduce.*{reason}"):
        mw.simulate(lambda: own_step(Net(REFUSED[reason]), {"tp": 2}), 2)


def test_a_model_without_a_head_is_refused_before_it_changes():
    def program():
        model = nn.Sequential(nn.Linear(3, 3))
        with pytest.raises(mw.UnsupportedError, match=r"no nn\.Linear with an output for each token"):
            mw.fully_shard(model, mw.Mesh({"fsdp": 2}), fused_loss=True)
        with pytest.raises(mw.LayoutError, match="fused_loss must be True or False"):
            mw.parallelize(model, mw.Mesh({"fsdp": 2}), fused_loss="yes")
        return type(model[0].weight)

    assert mw.simulate(program, 2)[0] is nn.Parameter


def test_a_target_outside_the_vocabulary_is_an_error_as_on_one_device():
    with pytest.raises(IndexError):
        mw.simulate(lambda: own_step(Net(lambda _, x, y: flat(x, y * 0 + CLASSES)), {"tp": 2}), 2)


def test_a_call_without_labels_gets_logits_and_in_training_a_warning():
    def program():
        model = Net(None)
        expected, model = model(tokens()[0])[0], mw.parallelize(model, mw.Mesh({"tp": 1}), fused_loss=True)
        with pytest.warns(UserWarning, match="saves no memory in a call without"):
            torch.testing.assert_close(model(tokens()[0])[0].full(), expected)

    mw.simulate(program, 1)


class Around(nn.Module):
    """As in a LightningModule, a method of its own calls the model."""

    def __init__(self):
        super().__init__()
        self.net = Net(LOSSES["shifted"])

    def training_step(self, batch):
        return self.net(*batch)

    def forward(self, batch):
        return self.training_step(batch)


@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
@pytest.mark.parametrize("method", ["training_step", "__call__"])
def test_the_labels_may_be_given_to_a_module_inside_the_model(wrap, method):
    def step(model):
        logits, loss = getattr(model, method)(tokens())
        loss.backward()
        return logits is None, gradients(model)

    model = Around()
    fused, found = mw.simulate(lambda: step(wrap(copy.deepcopy(model), mw.Mesh({"fsdp": 2}), fused_loss=True)), 2)[1]
    assert fused
    torch.testing.assert_close(found, step(model)[1])


def test_fully_shard_with_a_frozen_head_under_autocast():
    def step(model, rows):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*(x[rows] for x in tokens()))[1]
        loss.backward()
        return loss.detach()

    def program():
        ours = mw.fully_shard(copy.deepcopy(model), mw.Mesh({"fsdp": 2}), fused_loss=True)
        return step(ours, [mw.rank()]), ours.head.weight.grad, ours.table.weight.grad.full(), ours.head.bias.grad.full()

    model = Net(LOSSES["softcap_and_scales"])
    model.head.weight.requires_grad_(False)
    found = mw.simulate(program, 2)[1]
    loss = [step(model, [row]) for row in range(2)][1]
    expected = loss, None, model.table.weight.grad / 2, model.head.bias.grad / 2
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-8)  # A few roundings to bfloat16.


def library_step(model, batch, sizes=None, options=None):
    model = mw.parallelize(model, mw.Mesh(sizes), fused_loss=True, **options or {}) if sizes else model
    out = model(**batch)
    assert (out["logits"] is None) == bool(sizes)
    out["loss"].backward()
    return {"loss": torch.tensor(out["loss"].item()), **gradients(model)}


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("Gemma2", {"cp": 2, "tp": 2}, {"sequence_parallel": True, "recompute": True}),
        ("Qwen3-MoE", {"ep": 2}, {}),
        ("BERT", {"fsdp": 4}, {}),
        pytest.param("Llama", {"tp": 2}, {"compile": {"backend": "eager"}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_models_of_transformers_with_the_count_of_an_accumulated_batch(family, sizes, options):
    model, batch = build(family), batch_for(family) | {"num_items_in_batch": torch.tensor(77)}
    found = mw.simulate(library_step, prod(sizes.values()), model, batch, sizes, options)
    assert_same_step(found[-1], library_step(model, batch))


def test_real_processes_and_check(four_processes):
    model, batch = build("Llama"), batch_for("Llama")
    found = four_processes(library_step, model, batch, {"fsdp": 2, "tp": 2})
    assert_same_step(found[3], library_step(copy.deepcopy(model), batch))
    assert mw.check(lambda: build("Llama"), batch, mw.Mesh({"tp": 2}), fused_loss=True)


def test_a_head_that_is_replaced_or_copied_later_is_fused_too():
    peft = pytest.importorskip("peft")

    def program(sizes=None):
        model = mw.parallelize(build("Qwen3"), mw.Mesh(sizes), fused_loss=True) if sizes else build("Qwen3")
        model.resize_token_embeddings(37)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
        out = model(**batch_for("Qwen3"))
        out.loss.backward()
        return out.logits is None, whole(model.lm_head.modules_to_save["default"].weight.grad)

    (fused, found), (_, expected) = mw.simulate(program, 2, {"tp": 2})[0], program()
    assert fused
    assert_same_step(found, expected)


def fused_or_refused(model, batch):
    model = mw.parallelize(model, mw.Mesh({"tp": 2}), fused_loss=True)
    loss = model(**batch)["loss"]
    loss.backward()
    found = {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: whole(x).double() for name, x in found.items()}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_every_type_of_the_sweep_is_exact_or_refused(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_TILE", (16, 50))
    outcomes = {}
    for kind in TYPES:
        try:
            model, batch, expected = on_one_device(kind)
        except Exception:
            continue
        if "labels" in batch:
            try:
                found = mw.simulate(fused_or_refused, 2, model, batch)[1]
                outcomes[kind] = difference(
                    found, {name: x for name, x in expected.tensors.items() if name != "logits"}
                )
            except mw.UnsupportedError as error:
                print(kind, error)
                outcomes[kind] = "refused"
    assert {kind: x for kind, x in outcomes.items() if x not in (None, "refused")} == {}
    assert [*outcomes.values()].count(None) > 0.9 * len(outcomes)
