"""Models that loop over their experts themselves, against the same models on one process."""

import copy
import warnings
from collections import Counter
from functools import partial
from math import prod
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import meshwright as mw
from tests.parallel.expert_parallel import loops
from tests.parallel.expert_parallel.loops import FlatExperts, Listed, Stacked, model_of
from tests.parallel.training import gradients, whole

MESHES = {"ep": 2}, {"ep": 3}, {"fsdp": 2, "ep": 2}, {"cp": 2, "tp": 2}, {"fsdp": 3}, {"dp": 2, "ep": 4}
FORMS = Listed, Stacked, FlatExperts


def inputs(rows=3, length=7):
    return torch.randn(rows, length, loops.WIDTH, generator=torch.Generator().manual_seed(1)).double()


def step(model, x):
    out = model(x := x.clone().requires_grad_())
    out.sin().sum().backward()
    return {"out": whole(out), "input": x.grad, **gradients(model)}


def on_mesh(model, sizes, x, options):
    model = mw.parallelize(model, mw.Mesh(sizes), **options)
    torch.manual_seed(2)
    return step(model, x)


def compare(model, sizes, x=None, **options):
    x = inputs() if x is None else x
    ranks = mw.simulate(on_mesh, prod(sizes.values()), model, sizes, x, options)
    torch.testing.assert_close(ranks, [step(copy.deepcopy(model), x)] * len(ranks))


@pytest.mark.long
@pytest.mark.parametrize("mesh", range(len(MESHES)))
@pytest.mark.parametrize("loop", range(len(loops.LOOPS)))
def test_every_loop_on_every_mesh(loop, mesh):
    """The forms and the numbers of tokens take turns, so that each meets every loop and every mesh."""
    form, shape = FORMS[(loop + mesh) % 3], [(3, 7), (1, 1), (2, 1)][(loop + mesh // 2 + mesh) % 3]
    compare(model_of(form, loops.LOOPS[loop]), MESHES[mesh], inputs(*shape))


@pytest.mark.parametrize(("loop", "form"), list(zip(loops.SPARSE, FORMS * 2, strict=False)))
def test_all_experts_of_a_layer_run_between_two_all_to_alls(loop, form):
    def program(model):
        mw.parallelize(model, mw.Mesh({"ep": 2}))
        with mw.trace() as trace, mw.strict():
            model(inputs())
        others = [x for x in trace.events if x.shape and not x.operator.startswith("gathering")]
        assert not [x for x in others if x.bytes_received and prod(x.shape) > loops.CHOICES * 21]
        names = Counter(event.operator for event in trace.events)
        return names["tokens for experts"], names["the outputs of experts"]

    model = model_of(form, loop)[:1]
    assert mw.simulate(program, 2, model) == [(1, 1)] * 2
    compare(model, {"ep": 2})


@pytest.mark.parametrize("loop", [loops.with_capacity, loops.on_all_tokens])
def test_what_the_loop_does_to_several_rows_at_once_sees_them_all_in_order(loop):
    compare(model_of(Listed, loop, loops.Centered if loop is loops.with_capacity else loops.Gated)[:1], {"ep": 3})


def test_a_rank_holds_whole_experts_and_multiplies_all_their_rows_at_once():
    def program(model):
        mw.parallelize(model, mw.Mesh({"ep": 2}))
        with Products() as products:
            model(inputs().float())
        return {len(x.to_local()) for name, x in model.named_parameters() if name.endswith("up")}, products.count

    model = model_of(FlatExperts, loops.by_where)[:1].float()
    products = Counter({"_grouped_mm": 2, "addmm": 1})
    assert mw.simulate(program, 2, model) == [({3 * loops.HIDDEN}, products), ({2 * loops.HIDDEN}, products)]
    compare(model, {"ep": 2}, inputs().float())


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if (name := op.overloadpacket.__name__).endswith("mm") and not args[0].is_meta:
            self.count[name] += 1
        return op(*args, **kwargs or {})


def test_a_models_own_grouped_products_leave_the_experts_where_they_are():
    model = model_of(Stacked, loops.by_grouped_mm)[:1].float()
    with mw.strict():
        compare(model, {"ep": 2}, inputs().float())


@pytest.mark.long
@pytest.mark.parametrize("form", [Listed, Stacked])
def test_recomputed_experts_on_a_mesh_of_their_own(form):
    expert_mesh = mw.Mesh({"ep": 2, "fsdp": 2})
    compare(model_of(form, loops.by_one_hot)[:1], {"fsdp": 2, "tp": 2}, expert_mesh=expert_mesh, recompute=True)


@pytest.mark.long
def test_tp_may_divide_the_tokens_inside_a_sequence():
    with mw.strict():
        compare(model_of(Listed, loops.by_where)[:1], {"ep": 2, "tp": 2}, inputs(2, 4))


@pytest.mark.long
@pytest.mark.parametrize(("form", "loop"), [(Listed, loops.by_where), (Stacked, loops.by_one_hot)])
def test_selective_recomputation_routes_no_token_again(form, loop):
    def received(model, recompute):
        on_mesh(model, {"ep": 2}, inputs(), {"recompute": recompute})
        return mw.counters().bytes_received

    compare(model := model_of(form, loop), {"ep": 2}, recompute="selective")
    assert mw.simulate(received, 2, model, "selective") <= mw.simulate(received, 2, model, False)


def test_dropout_in_the_experts_is_the_same_on_every_mesh():
    model = model_of(Listed, loops.by_where, partial(loops.Gated, 0.5))[:1]
    one, two = (mw.simulate(on_mesh, n, model, {"ep": n}, inputs(), {"recompute": n > 1})[0] for n in (1, 2))
    torch.testing.assert_close(two, one)
    assert not torch.allclose(one["out"], model.eval()(inputs()))


@pytest.mark.long
@pytest.mark.parametrize("form", [Listed, Stacked])
def test_autocast_and_inference_mode(form):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            return whole(model(inputs().float()))

    model = model_of(form, loops.by_one_hot)[:1].float()
    found = mw.simulate(lambda model: program(mw.parallelize(model, mw.Mesh({"ep": 2}))), 2, model)
    # The bias of a grouped product is added after the product has been rounded to bfloat16.
    torch.testing.assert_close(found[0], program(model), rtol=0, atol=2**-5 if form is Stacked else 1e-6)


@pytest.mark.long
def test_a_model_that_is_only_the_loop():
    torch.manual_seed(0)
    compare(Listed(loops.by_where).double(), {"ep": 2})


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def doubled_rows(layer, x, chosen, weights):
    return loops.by_where(SimpleNamespace(expert=lambda *args: Doubled.apply(layer.expert(*args))), x, chosen, weights)


def doubled_sum(loop, *args):
    return Doubled.apply(loop(*args))


@pytest.mark.parametrize("loop", [doubled_rows, *(partial(doubled_sum, x) for x in (loops.by_where, loops.by_one_hot))])
def test_an_autograd_function_never_misses_the_gradient_of_work_that_was_put_off(loop):
    model = model_of(Listed, loop)[:1]
    with pytest.raises(mw.UnsupportedError, match=r"custom autograd function.*`plan`"):
        compare(model, {"ep": 2})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mw.FallbackWarning)
        compare(model, {"fsdp": 2}, inputs(2, 1), plan={"*.experts.*": "_"})


class ScalesItsGradient(Listed):
    def forward(self, x):
        return Doubled.apply(super().forward(x))


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_a_loop_that_shows_such_a_function_runs_as_it_is_written():
    with pytest.warns(UserWarning, match="no experts"):
        compare(model_of(ScalesItsGradient, loops.by_where)[:1], {"ep": 2}, inputs(2, 1))


def test_a_list_is_taken_for_experts_by_its_name_or_its_routers_size():
    def program(model):
        mw.parallelize(model, mw.Mesh({"ep": 2}))
        return [name for name in sizes if not len(getattr(model, name)[-1].weight.to_local())]

    model, sizes = loops.Mixture(None), {"layers": 3, "shared_experts": 5, "mlps": 5, "experts": 2}
    for name, size in sizes.items():
        model.add_module(name, nn.ModuleList(nn.Linear(2, 2) for _ in range(size)))
    assert mw.simulate(program, 2, model)[0] == ["mlps", "experts"]


def on_real_processes():
    return on_mesh(model_of(Listed, loops.by_one_hot), {"fsdp": 2, "ep": 2}, inputs(), {})


@pytest.mark.usefixtures("both_ways")
def test_a_list_of_experts_on_real_processes(four_processes):
    expected = step(model_of(Listed, loops.by_one_hot), inputs())
    torch.testing.assert_close(four_processes(on_real_processes), [expected] * 4)


class Changed(nn.Linear):
    def __init__(self, change):
        super().__init__(loops.WIDTH, loops.WIDTH)
        self.change = change

    def forward(self, x):
        return self.change(super().forward(x))


def changed(change):
    return model_of(Listed, loops.by_where, partial(Changed, change))[:1]


def writes_to_a_slice(h):
    h[:, :3] += 1
    return h


def writes_to_the_base(h):
    view, copied = h.unsqueeze(1), h[:, :4].contiguous()
    h.mul_(2)
    return view.squeeze(1) + copied.repeat(1, 2)


def writes_through_an_unknown_view(h):
    view = h[:, :4]
    h.t().mul_(3)
    return torch.cat([view, view], 1)


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@pytest.mark.parametrize("change", [writes_to_a_slice, writes_to_the_base, writes_through_an_unknown_view])
def test_views_of_an_experts_rows_share_their_memory(change):
    compare(changed(change), {"ep": 2}, inputs(2, 2))


def hooks_after_use(h):
    out = h.tanh()
    h.register_hook(torch.neg)
    return out


def test_a_hook_never_misses_the_gradient_of_work_that_was_put_off():
    with pytest.raises(mw.UnsupportedError, match=r"register_hook.*`plan`"):
        compare(changed(hooks_after_use), {"ep": 2})


double = Doubled.apply


def doubled_by_a_helper(x):
    return double(x)


class CallsAHelper(nn.Linear):
    def forward(self, x):
        return doubled_by_a_helper(super().forward(x))


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_experts_with_an_autograd_function_in_a_helper_or_a_backward_hook_run_as_they_are_written():
    compare(model_of(Listed, loops.by_where, partial(CallsAHelper, 8, 8))[:1], {"fsdp": 2}, inputs(2, 1))
    model = changed(torch.tanh)
    for expert in model[0].mixture.experts:
        expert.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))
    compare(model, {"ep": 2}, inputs(2, 1))


class HalvesItsWeight(nn.Linear):
    def forward(self, x):
        before = super().forward(x)
        self.weight.data.mul_(0.5)
        return before + super().forward(x)


def test_a_write_to_an_experts_weight_reaches_only_the_products_after_it():
    def program(model):
        with torch.no_grad():
            return whole(model(inputs(2, 2)))

    model = model_of(Listed, loops.by_where, partial(HalvesItsWeight, 8, 8))[:1]
    found = mw.simulate(lambda model: program(mw.parallelize(model, mw.Mesh({"ep": 2}))), 2, model)
    torch.testing.assert_close(found, [program(model)] * 2)


def resets_a_buffer(layer, x, *routing):
    layer.register_buffer("state", torch.zeros(x.shape))
    return loops.by_where(layer, x, *routing)


def test_a_buffer_that_the_loop_sets_is_a_real_tensor():
    def program(model):
        mw.parallelize(model, mw.Mesh({"ep": 2}))(inputs(2, 2))
        return type(model[0].mixture.state)

    assert mw.simulate(program, 2, model_of(Listed, resets_a_buffer)[:1]) == [torch.Tensor] * 2
