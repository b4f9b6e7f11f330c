"""Under a compute dtype, what was made float32 on purpose stays so, and whatever trains has float32 shards."""

import copy

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.parallel.stacks import PAIR, Stack, mlp
from tests.parallel.training import whole

on_both_wrappers = pytest.mark.parametrize("wrap", [mw.fully_shard, mw.parallelize])


@on_both_wrappers
@pytest.mark.parametrize("unfreeze", [lambda p: p.requires_grad_(), lambda p: setattr(p, "requires_grad", True)])
def test_a_layer_that_is_unfrozen_later_trains_as_if_never_frozen(wrap, unfreeze):
    def program(model, frozen):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        wrap(model.requires_grad_(not frozen), PAIR, compute_dtype=torch.bfloat16)(x)
        assert model.weight.dtype == (torch.bfloat16 if frozen else torch.float32)
        for parameter in model.parameters():
            unfreeze(parameter)
        assert model.weight.dtype == torch.float32
        model(x).square().sum().backward()
        optimizer.step()
        return model.weight.full()

    model, x = nn.Linear(16, 16).bfloat16(), torch.randn(4, 16)
    late, always = (mw.simulate(program, 2, model, frozen)[0] for frozen in (True, False))
    assert torch.equal(late, always) and (late != model.weight).all()


@on_both_wrappers
def test_a_layer_that_is_frozen_between_wrapping_and_the_first_call_has_no_master_copy(wrap):
    def program(model):
        wrap(model, PAIR, compute_dtype=torch.bfloat16)[0].requires_grad_(False)
        first = model(x).sum()
        model[1].requires_grad_(False)  # The graph of `first` still needs this one as it is.
        model(x)
        dtypes = [layer.weight.dtype for layer in model]
        model.requires_grad_()
        first.backward()
        return dtypes, model[0].weight.full(), model[1].weight.grad.dtype

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16(), torch.randn(4, 4)
    dtypes, unfrozen, grad_dtype = mw.simulate(program, 2, model)[0]
    assert [*dtypes, grad_dtype] == [torch.bfloat16, torch.float32, torch.float32]
    torch.testing.assert_close(unfrozen, model[0].weight.float(), rtol=0, atol=0)


class TimeBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, t):
        return x + self.linear(t[:, None].expand(-1, 4).sin())


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList([TimeBlock()])

    def forward(self, x, t):
        return self.blocks[0](self.first(x), t)


@on_both_wrappers
def test_without_cast_inputs_a_timestep_keeps_its_digits(wrap):
    def program(model, cast_inputs):
        out = wrap(model, PAIR, compute_dtype=torch.bfloat16, cast_inputs=cast_inputs)(x, t)
        assert out.dtype == torch.bfloat16
        return (whole(out) - expected).abs().max()

    model, x, t = Denoiser(), torch.randn(4, 4), torch.tensor([997.0, 998.3, 999.0, 1001.7])
    expected = model(x, t)
    assert mw.simulate(program, 2, model, False)[0] < 0.02 < 0.2 < mw.simulate(program, 2, model, True)[0]


def dtypes_in_forward(model, wrap):
    seen = {}
    for name, module in wrap(model, PAIR, compute_dtype=torch.bfloat16, units=[]).named_modules():
        if hasattr(module, "weight"):
            module.register_forward_hook(lambda module, *_, name=name: seen.update({name: module.weight.dtype}))
    out = model(torch.ones(2, 4))
    out.sum().backward()
    return [name for name, dtype in seen.items() if dtype == torch.float32], whole(out)


@on_both_wrappers
@pytest.mark.parametrize("attribute", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_modules_that_the_library_marks_stay_in_float32(wrap, attribute):
    model = Stack(mlp(), mlp())
    setattr(model, attribute, ["blocks.*.2"])
    assert mw.simulate(dtypes_in_forward, 2, model, wrap)[0][0] == ["blocks.0.2", "blocks.1.2"]


@on_both_wrappers
def test_a_float32_norm_in_a_bfloat16_model_stays_so(wrap):
    model = Stack(mlp().bfloat16(), nn.LayerNorm(4), mlp().bfloat16())
    nn.init.normal_(model.blocks[1].weight)
    names, out = mw.simulate(dtypes_in_forward, 2, model, wrap)[0]
    assert names == ["blocks.1"] and torch.equal(out, copy.deepcopy(model)(torch.ones(2, 4).bfloat16()))


@on_both_wrappers
def test_float32_adapters_on_a_frozen_bfloat16_model_are_computed_in_bfloat16(wrap):
    model = Stack(mlp().bfloat16().requires_grad_(False), nn.Linear(4, 1))
    assert mw.simulate(dtypes_in_forward, 2, model, wrap)[0][0] == []
