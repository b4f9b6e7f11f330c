import copy
import gc
import pickle
from dataclasses import dataclass
from math import prod
from operator import attrgetter, itemgetter

import pytest
import torch
import transformers
from torch import nn

import meshwright as mw
from meshwright.demo.model import ByteTransformer
from tests.parallel.training import assert_same_training, tiny_llama, train

BOTH = {"fsdp": 2, "cp": 2}


def compare(model, sizes, **batch):
    results = mw.simulate(lambda m: train(mw.parallelize(m, mw.Mesh(sizes)), **batch), prod(sizes.values()), model)
    expected = train(model, **batch)
    for found in results:
        assert_same_training(found, expected)


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        (BOTH, (2, 13)),
        (BOTH, (1, 9)),
        (BOTH, (3, 3)),
        ({"dp": 2}, (3, 5)),
        ({"fsdp": 3}, (2, 5)),
        ({"cp": 3}, (2, 11)),
        ({"cp": 4}, (1, 3)),
        ({"fsdp": 1, "tp": 1}, (2, 5)),
        ({"cp": 2, "dp": 2, "fsdp": 2}, (5, 7)),
    ],
    ids=str,
)
def test_llama_on_any_mesh_and_size(sizes, shape):
    ids = torch.randint(101, shape)
    compare(tiny_llama(), sizes, input_ids=ids, labels=ids)


def test_dropout_and_batch_norm_give_what_they_give_on_one_rank():
    class Net(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def program(model, sizes):
        found = train(mw.parallelize(model, mw.Mesh(sizes)), x=x)
        return found, model[1].running_var

    layers = torch.nn.Conv1d(3, 4, 2, bias=False), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.4), torch.nn.Linear(4, 2)
    model, x = Net(*layers).double(), torch.randn(5, 3, 5, dtype=torch.float64)
    [expected] = mw.simulate(program, 1, model, {"dp": 1})
    torch.testing.assert_close(mw.simulate(program, 4, model, {"dp": 2, "fsdp": 2}), [expected] * 4)


def test_llama_where_a_rank_has_no_target():
    model, ids = tiny_llama(), torch.randint(101, (3, 2))
    results = mw.simulate(lambda m: train(mw.parallelize(m, mw.Mesh(BOTH)), input_ids=ids, labels=ids), 4, model)
    expected = train(model, input_ids=ids, labels=ids)
    # The one target's query sees one key, so these gradients are zero but for rounding, on one device too.
    for name in [name for name in expected[1] if "q_proj" in name or "k_proj" in name]:
        assert all(gradients.pop(name).abs().max() < 1e-8 for _, gradients in (expected, *results))
    for found in results:
        assert_same_training(found, expected)


def test_ranks_with_few_or_no_targets():
    ids = torch.randint(101, (2, 8))
    labels = ids.clone()
    labels[0], labels[1, 2:5] = -100, -100
    compare(tiny_llama(), BOTH, input_ids=ids, labels=labels, attention_mask=torch.ones_like(ids))


def test_embeddings_as_the_input():
    batch = {"attention_mask": torch.ones(2, 7), "inputs_embeds": torch.randn(2, 7, 36)}
    compare(tiny_llama(), BOTH, **batch, labels=torch.randint(101, (2, 7)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("width", [18, 144])
def test_activation_checkpointing(reentrant, width):
    model, ids = tiny_llama(use_cache=False, hidden_size=width), torch.randint(101, (2, 9))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    compare(model, BOTH, input_ids=ids, labels=ids)


def test_frozen_parameters():
    model, ids = tiny_llama(), torch.randint(101, (2, 9))
    model.model.layers[1].requires_grad_(False)
    model.model.layers[0].input_layernorm.requires_grad_(False)
    compare(model, BOTH, input_ids=ids, labels=ids)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    def logits(model):
        with mode():
            return torch.tensor(model.eval()(ids).logits.tolist())

    model, ids = tiny_llama(), torch.randint(101, (2, 9))
    torch.testing.assert_close(
        mw.simulate(lambda m: logits(mw.parallelize(m, mw.Mesh(BOTH))), 4, model)[0], logits(model)
    )


@pytest.mark.parametrize("length", [21, 64])
def test_a_cp_step_moves_only_weights_keys_values_and_their_gradients(length):
    model, ids = tiny_llama(), torch.randint(101, (2, length))

    def program(model):
        mw.parallelize(model, mw.Mesh({"cp": 2}))
        model(input_ids=ids, labels=ids)  # The first call also compares the ranks' batches.
        before = mw.counters()
        model(input_ids=ids, labels=ids).loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        return (mw.counters() - before).bytes_received

    # Each element of a weight reaches the one rank that lacks it, again for a block's backward, and has a gradient.
    # An odd number of rows is padded by one.
    def padded(module):
        return sum(p[0].nbytes * (len(p) + len(p) % 2) for p in module.parameters())

    weights = 2 * padded(model) + padded(model.model.layers)
    # Of the four zigzag chunks, no query of the other rank sees the last.
    tokens = length - len(torch.arange(length).tensor_split(4)[3])
    keys_and_values = 2 * (2 * tokens * 3 * 4) * 4
    layers, passes = 2, 3  # They travel forward and backward, and their gradients come back.
    loss_and_count = 2 * 2 * 4
    assert sum(mw.simulate(program, 2, model)) == weights + layers * passes * keys_and_values + loss_and_count


def test_between_steps_a_rank_holds_only_its_share():
    seen = []

    def plain_bytes():
        gc.collect()
        storages = [x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter)]
        seen.extend(storages)  # What earlier tests left in caches must not be freed between two readings.
        return sum({storage.data_ptr(): storage.nbytes() for storage in seen}.values())

    def program():
        model = mw.parallelize(ByteTransformer(8), mw.Mesh(BOTH))
        optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(256, (2, 8))
        loss = model(ids, ids)["loss"]
        loss.backward()
        optimizer.step()
        for p in model.parameters():
            for x in (p, p.grad, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"]):
                assert x.to_local().untyped_storage().nbytes() == p.numel() * 4 // 4
        return model, optimizer, loss

    size, before = sum(p.nbytes for p in ByteTransformer(8).parameters()), plain_bytes()
    kept = mw.simulate(program, 4)
    # All four ranks together hold one copy of the parameters, the gradients and the two moments.
    assert 4 * size <= plain_bytes() - before < 4.05 * size
    assert len(kept) == 4


def test_all_ranks_start_from_the_first_ranks_weights_buffers_and_seed():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 5)
        model.register_buffer("noise", torch.randn(2))
        return model

    def summary(model):
        return {name: x.tolist() for name, x in model.state_dict().items()}, torch.rand(1).item()

    found = mw.simulate(lambda: summary(mw.parallelize(build(mw.rank()), mw.Mesh({"fsdp": 2}, [1, 0]))), 2)
    assert found == [summary(build(1))] * 2


def test_an_optimizer_made_before_wrapping_still_trains_the_model():
    def step(model, wrap):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        assert wrap(model) is model
        (model(torch.ones(3, 2)).sum() + model.weight.square().sum()).backward()
        optimizer.step()
        return model.weight.tolist()

    model = nn.Linear(2, 3)
    found = mw.simulate(step, 2, model, lambda m: mw.parallelize(m, mw.Mesh({"fsdp": 2})))[0]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(step(model, lambda m: m)))


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor


class Unpacking(nn.Linear):
    def forward(self, batch, unpack, log):
        log.append(super().forward(unpack(batch).mul_(2)))
        if isinstance(batch, dict):
            batch["seen"] = True


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: {"x": x}, itemgetter("x")),
        (lambda x: transformers.BatchEncoding({"x": x}), itemgetter("x")),
        (lambda x: [None, (x,)], lambda batch: batch[1][0]),
        (Batch, attrgetter("x")),
    ],
)
def test_the_input_is_found_in_containers_and_writes_reach_the_caller(pack, unpack):
    def program():
        x, log = torch.ones(4, 2), []
        wrap(Unpacking(2, 2))(batch := pack(x), unpack, log)
        assert unpack(batch) is x
        assert not isinstance(batch, dict) or batch["seen"]
        return str(log[0].layout), x.sum().item()

    assert mw.simulate(program, 2) == [("fsdp", 16)] * 2


@pytest.mark.parametrize("axis", ["dp", "fsdp"])
def test_a_step_between_forward_and_backward_raises_as_on_one_device(axis):
    def program(model):
        loss = mw.parallelize(model, mw.Mesh({axis: 2}))(torch.ones(2, 2)).sum()
        with torch.no_grad():
            model[1].weight.add_(1)
        loss.backward()

    with pytest.raises(RuntimeError, match=r'Linear "1" was modified in place|modified by an inplace operation'):
        mw.simulate(program, 2, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def test_a_wrapped_model_can_be_copied_converted_and_loaded():
    def program(model, other):
        twin = copy.deepcopy(mw.parallelize(model, mw.Mesh({"fsdp": 2}))).double()
        twin.load_state_dict(other.state_dict())
        x = torch.randn(3, 2, dtype=torch.float64)
        torch.testing.assert_close(twin(x).full(), other.double()(x))
        assert model[0].weight.dtype == torch.float32

    mw.simulate(program, 2, *(nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 1)) for _ in range(2)))


@pytest.mark.parametrize(
    ("attempt", "kind", "message"),
    [
        (lambda: wrap(nn.Linear(2, 2), plan={"*.weight": "_"}), mw.LayoutError, "matches no parameter.*are weight"),
        (lambda: wrap(nn.Linear(2, 2), reshard_after_forward=2), mw.LayoutError, "True or False, not 2"),
        (lambda: wrap(nn.Linear(2, 2), plan={"weight": "fsdp"}), mw.LayoutError, "only split over tp and ep"),
        (lambda: wrap(nn.Linear(2, 2), plan={"*": "tp"}), mw.LayoutError, 'plan, at "\\*", for weight'),
        (lambda: wrap(nn.Linear(2, 2), expert_mesh=mw.Mesh({"ep": 1})), mw.LayoutError, "the same ranks"),
        (lambda: wrap(nn.Linear(2, 2), units="layers.*"), mw.LayoutError, "matches no module"),
        (lambda: wrap(nn.Linear(2, 2), units=[nn.Conv1d]), mw.LayoutError, "no Conv1d"),
        (lambda: wrap(nn.Linear(2, 2), compute_dtype="bf16"), mw.LayoutError, "compute_dtype"),
        (
            lambda: wrap(nn.Linear(2, 2), reshard_after_forward=not mw.rank()),
            mw.CommunicationError,
            "wrapper's options",
        ),
        (lambda: mw.parallelize(nn.Linear(2, 2), mw.Mesh({"data": 2})), mw.LayoutError, 'not know "data"'),
        (lambda: mw.parallelize(nn.Linear(2, 2), mw.Mesh(BOTH)), mw.LayoutError, "needs 4 ranks"),
        (lambda: wrap(nn.LazyLinear(2)), mw.UnsupportedError, "lazy"),
        (lambda: wrap(nn.Identity())("text"), mw.LayoutError, "no tensor to split"),
        (lambda: wrap(wrap(nn.Linear(2, 2))), mw.LayoutError, '"weight" is sharded already'),
        (lambda: wrap(nn.Linear(2, 2 + mw.rank())), mw.CommunicationError, "disagree on the model's shapes"),
        (lambda: wrap(nn.Linear(2, 2))(torch.ones(2, 2) * mw.rank()), mw.CommunicationError, "disagree on the batch"),
    ],
)
def test_mistakes_are_named_on_every_rank(attempt, kind, message):
    def program():
        with pytest.raises(kind, match=message):
            attempt()

    mw.simulate(program, 2)


def wrap(model, **options):
    return mw.parallelize(model, mw.Mesh({"fsdp": 2}), **options)


@pytest.mark.parametrize("wrapper", [mw.fully_shard, mw.parallelize])
def test_a_rank_can_pickle_its_wrapped_model(wrapper):
    def program(model):
        twin = pickle.loads(pickle.dumps(wrapper(model, mw.Mesh({"fsdp": 2}))))
        return twin(input_ids=ids, labels=ids).loss.item()

    model, ids = tiny_llama(), torch.arange(10).view(2, 5)
    assert mw.simulate(program, 2, model) == pytest.approx([model(input_ids=ids, labels=ids).loss.item()] * 2)


def test_a_gradient_from_a_use_outside_the_model_has_its_parameters_layout():
    def program(model):
        mesh = mw.Mesh({"fsdp": 2})
        weight = mw.parallelize(model, mesh).weight
        (mw.distribute(batch, mw.Layout(mesh, "fsdp")) @ weight).sum().backward()
        return str(weight.grad.layout), weight.grad.full()

    batch = torch.randn(600, 4)
    layout, grad = mw.simulate(program, 2, torch.nn.Linear(4, 4))[0]
    assert layout == "fsdp"
    torch.testing.assert_close(grad, batch.sum(0)[:, None].expand(4, 4))
