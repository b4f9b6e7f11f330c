"""Each of torch's own layers, on samples from torch's database, with its inputs and parameters sharded."""

import copy
import random
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import meshwright as mw
from tests.layouts import on


def run(module, arguments, place):
    def leaf(x):
        return place(x.detach()).requires_grad_(x.requires_grad) if type(x) is torch.Tensor else x

    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            setattr(owner, name, torch.nn.Parameter(place(weight.detach())))
    args, kwargs = tree_map(leaf, arguments)
    with torch.set_grad_enabled(module.training):
        results = [x for x in tree_leaves(module(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    if losses := [x.sum() for x in results if x.requires_grad]:
        sum(losses).backward()
    results += [weight.grad for weight in module.parameters() if weight.grad is not None]
    return [x.detach().full() if isinstance(x, mw.DistTensor) else x.detach() for x in results]


def by_rows(x):
    return mw.distribute(x, on({"x": 2}, "x" if x.ndim else ""))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
def test_every_layer_gives_the_plain_result(training):
    from torch.testing._internal.common_modules import module_db

    compared = 0
    for info in [info for info in module_db if "Lazy" not in info.name]:
        samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=training, training=training)
        for sample in random.Random(0).sample(samples, min(2, len(samples))):
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            module, arguments = (
                module.double().train(training),
                (sample.forward_input.args, sample.forward_input.kwargs),
            )
            state = torch.get_rng_state()
            expected = run(copy.deepcopy(module), arguments, torch.clone)
            if torch.equal(state, torch.get_rng_state()):  # Random values differ from plain torch's.
                found = mw.simulate(partial(run, arguments=arguments, place=by_rows), 2, module)[0]
                torch.testing.assert_close(found, expected, equal_nan=True, msg=f"{info.name}: {{}}".format)
                compared += 1
    assert compared > 150
