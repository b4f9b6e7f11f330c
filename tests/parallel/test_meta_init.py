"""Models that are built on meta."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import meshwright as mw
from tests.parallel.families import assert_same_step, batch_for, build, step
from tests.parallel.training import whole


def on_meta(model):
    with torch.device("meta"):
        return type(model)(model.config)


def state(model):
    return {name: whole(x) for name, x in (*model.named_parameters(), *model.named_buffers())}


@pytest.mark.parametrize("family", ["Llama", "GptOss", "BERT", "ViT"])
def test_values_follow_the_models_own_rules_and_do_not_depend_on_the_mesh(family):
    def program(sizes, wrap):
        return state(wrap(on_meta(build(family)), mw.Mesh(sizes)))

    real = type(build(family))(build(family).config)
    [alone] = mw.simulate(program, 1, {"x": 1}, mw.fully_shard)
    torch.testing.assert_close(mw.simulate(program, 4, {"fsdp": 2, "tp": 2}, mw.parallelize)[3], alone, rtol=0, atol=0)
    for name, buffer in real.named_buffers():
        assert torch.equal(alone[name], buffer)
    for name, parameter in real.named_parameters():
        if parameter.numel() > 100 and parameter.std():
            assert 0.7 < alone[name].std() / parameter.std() < 1.4, name
            assert torch.equal(alone[name] == 0, parameter == 0), name
        elif not parameter.std():
            assert torch.equal(alone[name], parameter), name


@pytest.mark.parametrize("wrap", [mw.fully_shard, mw.parallelize])
def test_a_tied_embedding_built_on_meta_then_loaded_has_both_gradient_parts(wrap):
    real, batch = build("Llama").float(), batch_for("Llama")

    def program():
        model = wrap(on_meta(real), mw.Mesh({"fsdp": 2}))
        model.load_state_dict(real.state_dict())
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return step(model, batch)

    assert_same_step(mw.simulate(program, 2)[0], step(real, batch))


def test_no_rank_makes_more_than_its_shard():
    class Sizes(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            self.most = max(self.most, out.numel() if type(out) is torch.Tensor and not out.is_meta else 0)
            return out

    def program():
        with Sizes() as sizes:
            mw.fully_shard(nn.Linear(400, 400, device="meta"), mw.Mesh({"fsdp": 4}))
        return sizes.most

    assert mw.simulate(program, 4) == [400 * 100] * 4


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.table = nn.Parameter(torch.ones(3)), nn.Buffer(torch.arange(3.0), persistent=False)
        self.real, self.norm = nn.Linear(3, 3, device="cpu"), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(self.real(x)) * self.scale + self.table


def test_what_no_method_fills_is_named_until_it_has_values_and_real_tensors_are_kept():
    def program():
        with torch.device("meta"):
            model = Bare()
        before = model.real.weight.clone().detach()
        mw.fully_shard(model, mw.Mesh({"fsdp": 2}))
        assert torch.equal(model.real.weight.full(), before)
        with pytest.raises(mw.LayoutError, match="scale, table came from meta and got no values"):
            model(torch.ones(2, 3))
        nn.init.ones_(model.scale)
        with pytest.raises(mw.LayoutError, match=r"^table came"):
            model(torch.ones(2, 3))
        model.table.data.copy_(torch.arange(3))
        return model(torch.ones(2, 3)).round().tolist()

    assert mw.simulate(program, 2) == [[[0, 1, 2]] * 2] * 2


class AssignsNewTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.empty(5))
        self.register_buffer("steps", torch.empty(5))

    def reset_parameters(self):
        self.scale, self.steps = nn.Parameter(torch.full((5,), 2.0)), torch.arange(5.0)

    def forward(self, x):
        return x * self.scale + self.steps


def test_an_init_may_assign_new_tensors_and_not_fill_the_old():
    def program():
        with torch.device("meta"):
            model = AssignsNewTensors()
        return mw.fully_shard(model, mw.Mesh({"fsdp": 2}))(torch.ones(5)).tolist()

    assert mw.simulate(program, 2) == [[2, 3, 4, 5, 6]] * 2
