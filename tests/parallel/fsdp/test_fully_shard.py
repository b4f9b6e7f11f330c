import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.parallel.stacks import PAIR, Stack, compare, mlp
from tests.parallel.training import assert_same_training, gradients, tiny_llama, train


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("sizes", [{"x": 1}, {"dp": 3}, {"fsdp": 8}, {"dp": 2, "fsdp": 2}], ids=str)
def test_gradients_are_averaged_over_ranks_and_add_up_over_micro_batches(sizes):
    compare(Stack(mlp(), mlp()), sizes)


def test_outputs_that_are_written_in_place():
    compare(mlp())


def test_tied_weights_and_a_block_that_runs_twice():
    model = Stack(block := mlp(), mlp(), block, mlp())
    model.blocks[3][0].weight = model.blocks[1][0].weight
    compare(model)


def test_blocks_may_be_wrapped_first():
    def wrap(model, mesh):
        mw.fully_shard(model.blocks[0], mesh)
        return mw.fully_shard(model, mesh)

    compare(Stack(mlp(), mlp()), wrap=wrap)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    compare(Stack(mlp(), mlp(), call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant)))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Parameter(torch.randn(4)) for _ in range(3))
        self.scalar, self.wide = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.randn(4, dtype=torch.float64))
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x):
        return x * self.frozen * (self.second if x[0, 0, 0] else self.first) * self.scalar + self.wide.float()


@pytest.mark.usefixtures("both_ways")
def test_parameters_that_are_unused_on_some_ranks_frozen_0d_or_of_another_dtype():
    expected = compare(Stack(Odd()))
    assert {name for name, grad in expected.items() if grad is None} == {"blocks.0.unused", "blocks.0.frozen"}


@dataclass
class Boxed:
    hidden: dict


class Boxing(nn.Linear):
    def forward(self, x):
        return Boxed({"x": super().forward(x), "row": self.weight[0]})


def test_a_block_that_returns_a_dataclass_with_a_view_of_its_parameter():
    compare(Stack(Boxing(4, 4), Boxing(4, 4), call=lambda block, x: sum(block(x).hidden.values())))


def test_backward_twice_with_a_retained_graph():
    def program(model):
        loss = (mw.fully_shard(model, PAIR) if mw.world_size() > 1 else model)(torch.ones(1, 4)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    model = mlp()
    torch.testing.assert_close(mw.simulate(program, 2, model)[0], program(model))


def llama_beside_fsdp2(model, ids):
    from torch.distributed import device_mesh, fsdp

    peer, own = copy.deepcopy(model), ids[mw.rank()].unsqueeze(0)
    fsdp.fully_shard(peer, mesh=device_mesh.init_device_mesh("cpu", (4,)))
    peer(input_ids=own, labels=own).loss.backward()
    losses, ours = train(mw.fully_shard(model, mw.Mesh({"fsdp": 4})), input_ids=own, labels=own)
    torch.testing.assert_close(ours, {name: p.grad.full_tensor() for name, p in peer.named_parameters()})
    return losses, ours


@pytest.mark.usefixtures("both_ways")
def test_real_processes_agree_with_fsdp2_and_with_one_process(four_processes):
    model, ids = tiny_llama(), torch.randint(101, (4, 9))
    found = four_processes(llama_beside_fsdp2, model, ids)
    mean_losses = torch.tensor([losses for losses, _ in found]).mean(0).tolist()
    assert_same_training((mean_losses, found[0][1]), train(model, input_ids=ids, labels=ids))


class Keeping(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        self.row, self.extra = self.weight[0], (x @ self.weight).sin()
        return out


def test_what_a_block_keeps_for_later_stays_valid():
    compare(Stack(Keeping(4, 4), Keeping(4, 4), call=lambda block, x: block(x) + block.row + block.extra))
    compare(Stack(Keeping(4, 4), Keeping(4, 4), call=lambda block, x: (block(x), block.extra)[1]))


def test_a_part_of_a_block_can_be_called_or_checkpointed_alone():
    compare(Stack(mlp(), mlp(), call=lambda block, x: block[2](checkpoint(block[0], x, use_reentrant=False))))


def test_a_block_whose_hook_reads_its_parameters():
    compare(Stack(torch.nn.utils.spectral_norm(nn.Linear(4, 4)).eval(), mlp()))


def test_a_parameter_that_weighs_the_loss_outside_the_model():
    def program(model):
        loss = mw.fully_shard(model, PAIR)(torch.zeros(1, 4)).detach().sum() * 0 + mw.rank()
        with pytest.raises(mw.LayoutError, match="may differ by rank"):
            loss * model.bias[1]
        (loss * model.bias.full().sum()).backward()
        return model.bias.grad.tolist()

    assert mw.simulate(program, 2, nn.Linear(4, 2)) == [[0.5, 0.5]] * 2


def test_an_interrupted_forward_leaves_the_model_usable():
    def interrupt(*_):
        raise KeyboardInterrupt

    def wrap(model, mesh):
        with (
            mw.fully_shard(model, mesh).blocks[0][1].register_forward_hook(interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            model(torch.ones(1, 4))
        return model

    compare(Stack(mlp()), wrap=wrap)


def overwrite_a_saved_activation(model, x):
    loss = model(x).sum()
    x.zero_()
    loss.backward()


def step_between_forward_and_backward(model, x):
    loss = model(x).sum()
    with torch.no_grad():
        model.blocks[1].weight.add_(1)
    loss.backward()


@pytest.mark.parametrize(
    ("attempt", "kind", "message"),
    [
        (lambda model, x: x + model.blocks[0].bias, mw.LayoutError, "may differ by rank"),
        (lambda model, x: x @ (2 * model.blocks[0].weight.t()), mw.LayoutError, "may differ by rank"),
        (
            lambda model, x: model.blocks[mw.rank()](x),
            mw.CommunicationError,
            r"\[0\] have .*blocks.0.*\[1\] have .*blocks.1",
        ),
        (lambda model, x: [b(x) for b in model.blocks][mw.rank()].sum().backward(), mw.CommunicationError, "disagree"),
        (overwrite_a_saved_activation, RuntimeError, "modified by an inplace operation"),
        (step_between_forward_and_backward, RuntimeError, "modified in place"),
        (lambda model, x: mw.fully_shard(model, mw.Mesh({"fsdp": 2, "cp": 1})), mw.LayoutError, "one axis"),
    ],
)
def test_mistakes_are_named_on_every_rank(attempt, kind, message):
    def program(model):
        with pytest.raises(kind, match=message):
            attempt(mw.fully_shard(model, PAIR), torch.ones(1, 4))
        assert all(isinstance(p, mw.DistTensor) for p in model.parameters())

    mw.simulate(program, 2, Stack(nn.Linear(4, 4), nn.Linear(4, 4)))


def test_batch_norm_keeps_the_dtype_of_its_statistics_under_a_compute_dtype():
    def program():
        model, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []
        mw.fully_shard(model, PAIR, units=[], compute_dtype=torch.bfloat16)
        for layer in model:
            layer.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
        model(torch.randn(3, 4)).sum().backward()
        return seen

    assert mw.simulate(program, 2)[0] == [torch.bfloat16, torch.float32]
