"""What users and libraries do to a model, before or after it is wrapped, acts as on one device."""

import copy
from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import meshwright as mw
from tests.parallel.stacks import PAIR, Stack, mlp
from tests.parallel.training import gradients, tiny_llama, whole

WRAPPERS = {
    "fully_shard": (mw.fully_shard, {"fsdp": 2}),
    "fsdp": (mw.parallelize, {"fsdp": 2}),
    "dp": (mw.parallelize, {"dp": 2}),
    "tp": (mw.parallelize, {"tp": 2}),
}
BATCH = torch.linspace(-3, 3, 24, dtype=torch.float64).sin().view(6, 4)
on_each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def one_device_and_wrapped(program, model, wrapper, **options):
    """`program(model, wrap, x)` must give one device's result. Under `fully_shard`, `x` is half of the batch."""
    wrap, sizes = WRAPPERS[wrapper]

    def wrapped(model):
        x = BATCH.chunk(2)[mw.rank()] if wrap is mw.fully_shard else BATCH
        return program(model, lambda model: wrap(model, mw.Mesh(sizes), **options), x)

    torch.manual_seed(1)
    found = mw.simulate(wrapped, 2, model.double())
    torch.manual_seed(1)
    torch.testing.assert_close(found, [program(model, lambda model: model, BATCH)] * 2)


def trained(model, x, call=None, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        (call or model)(x).square().mean().backward()
        optimizer.step()
    return {name: whole(p) for name, p in nn.Module.named_parameters(model)}, gradients(model)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = linear(base.in_features, 2), linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def linear(*sizes):
    return nn.Linear(*sizes, dtype=torch.float64)


def loaded_by_assignment(model):
    state = {name: whole(p) * 2 for name, p in model.named_parameters()}
    model.load_state_dict(state, assign=True)


def grown(model):
    layer = model.blocks[1][2]
    layer.weight.data, layer.bias.data = torch.cat([whole(layer.weight)] * 2), torch.ones(8).double()


def own_forward(model):
    model.forward = MethodType(lambda self, x: self.blocks[0](x) * self.gain, model)


def forward_around_the_old_one(model):
    model.forward = lambda x, old=model.forward: old(x).tanh()


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


CHANGES = {
    "a layer replaced": lambda m: m.blocks[1].__setitem__(2, linear(7, 3)),
    "a block replaced": lambda m: m.blocks.__setitem__(0, mlp().double()),
    "a block added": lambda m: m.blocks.insert(0, nn.Sequential(linear(4, 4), nn.Tanh())),
    "a block copied": lambda m: m.blocks.append(copy.deepcopy(m.blocks[0])),
    "a block removed": lambda m: m.blocks.__delitem__(0),
    "LoRA": lambda m: [block.__setitem__(i, Lora(block[i])) for block in m.blocks for i in (0, 2)],
    "a plain parameter": lambda m: setattr(m.blocks[0][0], "bias", nn.Parameter(torch.randn(7).double())),
    "a derived parameter": lambda m: setattr(m.blocks[0][0], "weight", nn.Parameter(m.blocks[1][2].weight.t() * 2)),
    "a parameter removed": lambda m: setattr(m.blocks[0][0], "bias", None),
    "tied": lambda m: setattr(m.blocks[1][0], "weight", m.blocks[0][0].weight),
    "assigned": loaded_by_assignment,
    "grown": grown,
    "frozen": lambda m: m.blocks[0].requires_grad_(False),
    "weight norm": lambda m: parametrizations.weight_norm(m.blocks[0][0]),
    "pruned": lambda m: prune.l1_unstructured(m.blocks[0][0], "weight", 5),
    "a hook on a block": lambda m: m.blocks[0].register_forward_hook(lambda block, _, out: out + block[2].bias),
    "a hook on the model": lambda m: m.register_forward_hook(lambda model, _, out: out * model.gain),
    "another class": lambda m: setattr(m.blocks[0][0], "__class__", Doubling),
    "a recurrent layer": lambda m: m.blocks.append(Recurrent(4, 4, dtype=torch.float64)),
    "old weight norm": lambda m: nn.utils.weight_norm(m.blocks[0][0]),
    "a hook with a closure": lambda m: m.blocks[0].register_forward_hook(lambda *call: call[2] * m.blocks[1][2].bias),
    "its own forward": own_forward,
    "a forward around the old one": forward_around_the_old_one,
}


class Gained(Stack):
    def __init__(self):
        super().__init__(mlp(), mlp())
        self.gain, self.token = nn.Parameter(torch.rand(4) + 1), nn.Parameter(torch.randn(1, 4))

    def forward(self, x):
        return super().forward(x * self.gain)

    def features(self, x):
        return self.blocks[0](self._with_token(x))

    def _with_token(self, x):
        return self.token.expand(len(x), -1) + x * torch.full((4,), 2.0)

    @torch.no_grad()
    def set_gain(self, value):
        self.gain[:] = value

    def sample(self, rows):
        return torch.ones(rows, 4) * self.gain

    def by_hand(self, x):
        return x * (self.gain.full() if isinstance(self.gain, mw.DistTensor) else self.gain)

    def gain_itself(self):
        return self.gain

    def masked(self, x):
        return (x * self.gain).masked_fill_(x > 0.5, 0)

    def scale_gain(self, factor):
        gain = self.gain
        with torch.no_grad():
            gain.mul_(factor)

    def distance_to(self, other):
        return (self.gain - other).abs().max()

    def like_gain(self, x):
        return x.type_as(self.gain) if self.gain is not None and self.gain.ndim else None


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning", "ignore::FutureWarning", "error:A parameter is still")
@pytest.mark.parametrize("wrapper", ["fully_shard", "fsdp", "tp"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_between_steps(change, wrapper):
    def program(model, wrap, x):
        trained(wrap(model), x, steps=1)
        model.zero_grad()
        if wrapper == "fully_shard" and mw.rank():
            torch.manual_seed(7)  # What it makes must not count.
        CHANGES[change](model)
        return trained(model, x)

    one_device_and_wrapped(program, Gained(), wrapper)


def with_a_new_head(model, wrap):
    x = BATCH.repeat(2, 1)
    if wrap:
        wrap(model, mw.Mesh({"dp": 2, "fsdp": 2}))
        x = x.chunk(4)[mw.rank()] if wrap is mw.fully_shard else x
    trained(model, x, steps=3)
    torch.manual_seed(mw.rank() if wrap else 0)
    model.blocks[1][2] = linear(7, 3)
    return trained(model, x, steps=3)


@pytest.mark.parametrize("wrap", [mw.fully_shard, mw.parallelize])
def test_real_processes_adopt_a_new_layer(four_processes, wrap):
    model = Gained().double()
    torch.testing.assert_close(four_processes(with_a_new_head, model, wrap), [with_a_new_head(model, None)] * 4)


@on_each_wrapper
def test_a_new_head_that_is_called_beside_a_submodule(wrapper):
    def program(model, wrap, x):
        wrap(model).head = linear(4, 2)
        return trained(model, x, lambda x: model.head(model.blocks[0](x)))

    one_device_and_wrapped(program, Gained(), wrapper)


def test_a_new_layer_keeps_the_tensor_parallel_split_of_the_one_that_it_replaces():
    def program(model):
        before = str(mw.parallelize(model, mw.Mesh({"tp": 2})).blocks[0][0].weight.layout)
        model.blocks[0][0] = nn.Linear(4, 7)
        model(torch.ones(2, 4))
        return before, str(model.blocks[0][0].weight.layout)

    assert mw.simulate(program, 2, Stack(mlp())) == [("tp", "tp")] * 2


def test_a_layer_added_to_a_part_that_was_wrapped_first():
    def program(model, wrap, x):
        wrap(model.blocks[0])
        wrap(model).blocks[0].append(linear(4, 4))
        return trained(model, x)

    one_device_and_wrapped(program, Gained(), "fully_shard")


def test_a_run_with_a_new_layer_resumes_before_its_first_call(tmp_path):
    def program(model, resumes):
        mw.fully_shard(model, PAIR).blocks.append(nn.Linear(4, 2))
        optimizer = torch.optim.AdamW(model.parameters())
        if resumes:
            mw.load(tmp_path, model, optimizer)
        for step in range(resumes, 2):
            model(torch.ones(1, 4) + mw.rank()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if not step:
                mw.save(tmp_path, model, optimizer)
        return [whole(p) for p in model.parameters()]

    torch.testing.assert_close(*(mw.simulate(program, 2, Stack(mlp()), resumes) for resumes in (False, True)))


def test_ranks_that_change_the_model_differently_are_told():
    def program(model):
        mw.fully_shard(model, PAIR).blocks.append(nn.Linear(4, 2 + mw.rank()))
        with pytest.raises(mw.CommunicationError, match="change the model in the same way"):
            model(torch.ones(1, 4))

    mw.simulate(program, 2, Stack(mlp()))


@pytest.mark.parametrize(
    ("wrapper", "tied", "size"), [("fully_shard", True, 110), ("tp", False, 104), ("fsdp", True, 90)]
)
def test_resize_token_embeddings(wrapper, tied, size):
    def program(model, wrap, _):
        wrap(model)(ids).logits.sum().backward()
        model.zero_grad()
        model.resize_token_embeddings(size)
        return trained(model, ids, lambda ids: model(ids).logits)

    model, ids = tiny_llama(num_hidden_layers=1), torch.randint(90, (2, 5))
    if not tied:
        model.config.tie_word_embeddings, model.lm_head.weight = False, nn.Parameter(model.lm_head.weight + 1)
    one_device_and_wrapped(program, model, wrapper)


class Marked(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.weight.scale


@on_each_wrapper
@pytest.mark.parametrize("before", [True, False])
def test_hooks_and_attributes_of_a_parameter(wrapper, before):
    def program(model, wrap, x):
        weight, seen = (model if before else wrap(model)).blocks[0].weight, []
        weight.scale = 3.0
        weight.register_hook(lambda grad: grad * torch.arange(4))
        removed = weight.register_hook(lambda grad: grad * 0)
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(whole(p.grad)))
        model = wrap(model) if before else model
        removed.remove()
        return trained(model, x), seen

    one_device_and_wrapped(program, Stack(Marked(4, 4), mlp()), wrapper)


SUBSTITUTES = {
    "derived": lambda model: {name: 2 * p for name, p in model.named_parameters()},
    "some": lambda model: {"blocks.1.0.weight": model.blocks[0][0].weight.sin()},
    "whole": lambda model: {name: (p.full() if hasattr(p, "full") else p) * 2 for name, p in model.named_parameters()},
}


@on_each_wrapper
@pytest.mark.parametrize("kind", SUBSTITUTES)
def test_functional_call(wrapper, kind):
    def program(model, wrap, x):
        wrap(model)
        return trained(model, x, lambda x: torch.func.functional_call(model, SUBSTITUTES[kind](model), x) + model(x))

    one_device_and_wrapped(program, Gained(), wrapper, **{"recompute": True} if wrapper == "fsdp" else {})


@on_each_wrapper
def test_functional_call_leaves_another_models_parameters_as_they_are(wrapper):
    def program(model, wrap, _):
        other = Gained().double()
        out = torch.func.functional_call(wrap(model), dict(other.named_parameters()), BATCH)
        assert {type(p) for p in other.parameters()} == {nn.Parameter}
        return whole(out), whole(model(BATCH))

    one_device_and_wrapped(program, Gained(), wrapper)


def test_a_parameter_that_is_replaced_between_forward_and_backward():
    def program(model, wrap, x):
        loss, old = wrap(model)(x).square().mean(), model.blocks[1][0].weight
        model.blocks[1][0].weight = nn.Parameter(torch.ones(7, 4).double())
        (loss + model(x).mean()).backward()
        return whole(old.grad), gradients(model)

    one_device_and_wrapped(program, Gained(), "fully_shard")


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write

    def forward(self, x):
        with torch.no_grad():
            self.write(self)
        return super().forward(x)


WRITES = {
    "assigned": lambda m: setattr(m.weight, "data", torch.renorm(m.weight.data, 2, 0, 0.1)),
    "clamped": lambda m: m.weight.clamp_(-0.1, 0.1),
    "data": lambda m: m.weight.data.mul_(0.9),
    "a row": lambda m: m.weight[3].add_(1),
}


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@pytest.mark.parametrize("wrapper", ["fsdp", "dp"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_forward_reaches_the_shards(wrapper, write):
    def program(model, wrap, x):
        return trained(wrap(model), x, steps=3)

    one_device_and_wrapped(program, Stack(mlp(), Writing(WRITES[write])), wrapper)
    one_device_and_wrapped(program, Writing(WRITES[write]), wrapper)


def test_a_write_in_bfloat16_leaves_the_other_elements_their_digits():
    def program(model):
        mw.parallelize(model, PAIR, compute_dtype=torch.bfloat16)(torch.ones(2, 4))
        return model.weight.full()

    model = Writing(lambda m: m.weight.clamp_(max=0.125))
    assert torch.equal(mw.simulate(program, 2, model)[0], model.weight.clamp(max=0.125))


class Growing(nn.Linear):
    def forward(self, x):
        self.extra = nn.Parameter(torch.ones(4))
        return super().forward(x) * self.extra


@pytest.mark.parametrize(
    ("layer", "wrap", "message"),
    [
        *((Writing(write), mw.fully_shard, 'writes to a parameter, "blocks.0.weight"') for write in WRITES.values()),
        (Writing(WRITES["data"]), partial(mw.parallelize, recompute=True), "recompute would do twice"),
        (Writing(lambda m: setattr(m, "bias", nn.Parameter(torch.ones(4)))), mw.parallelize, "replaces the parameter"),
        (Writing(lambda m: m.weight.requires_grad_(False)), mw.parallelize, "freezes a parameter"),
        (Writing(lambda m: m.requires_grad_()).requires_grad_(False), mw.fully_shard, "unfreezes a parameter"),
        (Growing(4, 4), mw.fully_shard, 'has made the parameter "blocks.0.extra"'),
    ],
)
def test_a_write_that_cannot_be_kept_is_refused(layer, wrap, message):
    with pytest.raises(mw.UnsupportedError, match=message):
        mw.simulate(lambda model: wrap(model, PAIR)(torch.ones(2, 4)), 2, Stack(layer))


@on_each_wrapper
def test_methods_other_than_forward(wrapper):
    def program(model, wrap, x):
        wrap(model).set_gain(torch.arange(4.0))
        model.scale_gain(torch.tensor([1.0, 2, 3, 4]))
        assert model.gain_itself() is model.gain and (mw.rank() or model.like_gain(x) is x)
        return trained(
            model, x, lambda x: model.features(x) + model.by_hand(x) + model.sample(len(x)) + model.masked(x)
        )

    one_device_and_wrapped(program, Gained(), wrapper)


def test_a_method_that_calls_no_layer_sees_the_float32_shards():
    def program(model):
        other = model.gain.detach() + 0.001
        return mw.parallelize(model, PAIR, compute_dtype=torch.bfloat16).distance_to(other).item()

    assert mw.simulate(program, 2, Gained()) == pytest.approx([0.001] * 2, rel=1e-3)


def test_a_write_to_another_units_shard_must_be_equal_on_all_ranks():
    def program(model):
        mw.fully_shard(model, PAIR).blocks[0].register_forward_hook(
            lambda _, args, out: nn.init.constant_(model.blocks[1][0].weight, args[0].sum().item()) is None or None
        )
        model(torch.ones(1, 4))
        with pytest.raises(mw.CommunicationError, match="writes to a parameter"):
            model(torch.ones(1, 4) + mw.rank())

    mw.simulate(program, 2, Stack(mlp(), mlp()))


def test_a_hook_is_not_called_for_a_parameter_without_a_gradient():
    def program(model, wrap, x):
        wrap(model).token.register_hook(lambda grad: grad.clamp(-1, 1))
        return trained(model, x)

    one_device_and_wrapped(program, Gained(), "fully_shard")


def test_a_copy_of_a_part_copies_nothing_else_and_can_be_called():
    def program(model):
        twin = copy.deepcopy(mw.fully_shard(model, PAIR).blocks[0], memo := {})
        assert id(model.gain) not in memo
        return twin(torch.ones(1, 4))

    model = Gained()
    torch.testing.assert_close(mw.simulate(program, 2, model), [model.blocks[0](torch.ones(1, 4))] * 2)


def test_generate_of_an_inner_model_samples_as_on_one_device():
    def program(model, wrap, _):
        return wrap(model)["lm"].generate(ids, do_sample=True, max_new_tokens=4)

    ids = torch.randint(101, (2, 3))
    one_device_and_wrapped(program, nn.ModuleDict({"lm": tiny_llama(num_hidden_layers=1)}), "fsdp")


def test_what_cannot_be_averaged_or_stay_tied_gets_a_warning():
    def beside(model):
        trained(nn.Sequential(mw.fully_shard(model, PAIR), nn.Linear(4, 2)), torch.ones(1, 4))

    with pytest.warns(UserWarning, match="2 that are not sharded.*drift apart"):
        mw.simulate(beside, 2, mlp())
    model = Stack(mlp(), mlp())
    model.blocks[1][0].weight.data = model.blocks[0][0].weight.data
    with pytest.warns(UserWarning, match='"blocks.0.0.weight" and "blocks.1.0.weight" share their memory'):
        mw.simulate(lambda: mw.fully_shard(model, mw.Mesh({"fsdp": 1})), 1)


def test_a_method_that_gets_another_number_of_rows_on_each_rank():
    def program(model):
        return mw.fully_shard(model, PAIR).features(torch.ones(1 + mw.rank(), 4))

    model = Gained()
    torch.testing.assert_close(mw.simulate(program, 2, model), [model.features(torch.ones(n, 4)) for n in (1, 2)])


@pytest.mark.parametrize("wrap", [mw.fully_shard, mw.parallelize])
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.func.vmap(model)(x[None]),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.func.grad(lambda x: model.blocks[0](x).sum())(x),
    ],
)
def test_function_transforms_are_refused_by_name(wrap, transform):
    with pytest.raises(mw.UnsupportedError, match="vmap, grad, jvp"):
        mw.simulate(lambda model: transform(wrap(model, PAIR), torch.ones(2, 4)), 2, Stack(mlp()))


@pytest.mark.parametrize("wrapper", ["fsdp", "dp", "tp"])
def test_recompute_of_blocks_that_hold_their_parameters_or_change_their_buffers(wrapper):
    def program(model, wrap, x):
        return trained(wrap(model), x), [whole(buffer) for buffer in model.buffers()]

    normed = nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    model = nn.Sequential(nn.Linear(4, 9), nn.GELU(), nn.Linear(9, 4), normed)
    one_device_and_wrapped(program, model, wrapper, recompute=True)


def test_torchs_checkpoint_wrapper_and_a_scripted_activation():
    def program(model, wrap, x):
        model.blocks[0], model.blocks[1][1] = checkpoint_wrapper(model.blocks[0]), torch.jit.script(nn.Tanh())
        wrap(model.blocks[0])
        return trained(wrap(model), x)

    one_device_and_wrapped(program, Gained(), "fully_shard")
    with pytest.raises(mw.UnsupportedError, match="'0' is TorchScript"):
        mw.simulate(lambda: mw.fully_shard(nn.Sequential(torch.jit.script(nn.Linear(2, 2))), PAIR), 2)


def test_seeds_that_differ_before_fully_shard_get_a_warning(recwarn):
    def program(seed):
        torch.manual_seed(seed(mw.rank()))
        mw.fully_shard(nn.Linear(2, 2), PAIR)

    for seed in (lambda rank: 5, lambda rank: 2**60 + rank):
        mw.simulate(program, 2, seed)
    assert not recwarn
    mw.simulate(program, 2, lambda rank: 42 + rank)
    assert "after fully_shard" in str(recwarn[0].message) and recwarn[0].filename == __file__


class TrainsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def two_steps(self, x, optimizer):
        for _ in range(2):
            self.update((x * self.scale).square().mean(), optimizer)

    def update(self, loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_a_method_that_steps_the_optimizer_goes_on_with_the_new_values():
    def train(model, x):
        model.two_steps(x, torch.optim.SGD(model.parameters(), 0.5))
        return model.scale

    x = torch.randn(6, 4)
    found = mw.simulate(lambda: train(mw.parallelize(TrainsItself(), mw.Mesh({"fsdp": 2})), x).full(), 2)
    torch.testing.assert_close(found, [train(TrainsItself(), x)] * 2)
