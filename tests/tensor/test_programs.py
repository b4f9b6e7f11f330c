"""Random programs of views, changes in place of values and of shapes, and backward, against plain torch.

A state machine runs each step on plain tensors, and keeps the steps that torch accepts. The whole program then runs on
DistTensors, and all its tensors are compared.
"""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import meshwright as mw
from meshwright.strategies import meshes
from tests.layouts import layouts, numbered
from tests.profiles import LONG


def windows(x, d):
    """Return sizes, strides and an offset that reach outside x, unless autograd would have to follow that."""
    if x.requires_grad:
        return (2, x.shape[d] - 1), (x.stride(d),) * 2
    return (2, max(x.storage_offset() // 2, 1)), (1, 1 + d % 2), x.storage_offset() // 4


# Each takes a tensor, one that broadcasts to it, and a dim. All keep whole numbers whole, so results are exact.
VIEWS = {
    "transpose": lambda x, y, d: x.transpose(d, 0),
    "slice": lambda x, y, d: x.narrow(d, x.shape[d] // 3, (x.shape[d] + 1) // 2),
    "stride": lambda x, y, d: x[::2],
    "select": lambda x, y, d: x.select(d, -1),
    "unsqueeze": lambda x, y, d: x.unsqueeze(d),
    "split": lambda x, y, d: x.chunk(2, d)[-1],
    "unbind": lambda x, y, d: x.unbind(d)[-1],
    "flatten": lambda x, y, d: x.reshape(-1),
    "fold": lambda x, y, d: x.reshape(2 - x.numel() % 2, -1),
    "diagonal": lambda x, y, d: x.diagonal(0, d, d - 1),
    "expand": lambda x, y, d: x.expand(2, *x.shape),
    "unfold": lambda x, y, d: x.unfold(d, 2, 1),
    "detach": lambda x, y, d: x.detach(),
    "as_strided": lambda x, y, d: x.as_strided(*windows(x, d)),
    "reversed_dims": lambda x, y, d: x.as_strided(x.shape[::-1], x.stride()[::-1]),
}
NEW_VALUES = {
    "add": lambda x, y, d: x + y,
    "sum": lambda x, y, d: x.sum(d, keepdim=True),
    "cat": lambda x, y, d: torch.cat([x, x * 2], d),
    "clone": lambda x, y, d: x.clone(memory_format=torch.contiguous_format),
    "product": lambda x, y, d: x.reshape(len(x), -1) @ x.reshape(len(x), -1).T,
}
WRITES = {
    "add_": lambda x, y, d: x.add_(y * 1),
    "add_number_": lambda x, y, d: x.add_(3),
    "scale_": lambda x, y, d: x.mul_(-2),
    "clamp_": lambda x, y, d: x.clamp_(min=1.5),
    "copy_": lambda x, y, d: x.copy_(y * 2),
    "assign": lambda x, y, d: x.__setitem__(-1, 5) or x,
    "put": lambda x, y, d: x.__setitem__(torch.tensor([0, -1])[: len(x)], 6) or x,
    "through_data": lambda x, y, d: x.data.add_(2) is None or x,
    "out": lambda x, y, d: torch.neg(y.detach().expand(x.shape) * 1, out=x.detach()) is None or x,
    "fill_diagonal_": lambda x, y, d: x.fill_diagonal_(7, wrap=bool(d)),
}
SHAPE_CHANGES = {
    "squeeze_": lambda x, y, d: x.squeeze_(d),
    "squeeze_all_": lambda x, y, d: x.squeeze_(),
    "unsqueeze_": lambda x, y, d: x.unsqueeze_(d),
    "t_": lambda x, y, d: x.t_(),
    "transpose_": lambda x, y, d: x.transpose_(d, -1),
    "detach_": lambda x, y, d: x.detach_(),
    "as_strided_": lambda x, y, d: x.as_strided_(x.shape[::-1], x.stride()[::-1]),
}
# Autograd does not follow these, in torch either, so they are drawn only for programs without gradients.
REBINDINGS = {
    "shrink_": lambda x, y, d: x.resize_(max(x.numel() // 2, 1)),
    "grow_": lambda x, y, d: x.resize_(2, x.numel()).fill_(4),
    "set_": lambda x, y, d: x.set_(y),
    "data": lambda x, y, d: setattr(x, "data", y) or x,
    "foreach_": lambda x, y, d: torch._foreach_add_([x[::2], x[1::2]], [1, 2]) and x,
}
STEPS = VIEWS | NEW_VALUES | WRITES | SHAPE_CHANGES | REBINDINGS


def overlaps(x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride(), 0)
    return len(addresses.unique()) < x.numel()


def run(program, leaves):
    values = [leaf * 1 for leaf in leaves]
    for name, first, second, dim in program:
        x = values[-1 - first % len(values)]
        alike = [y for y in values if y.shape == x.shape[x.ndim - y.ndim :]]
        if type(x) is torch.Tensor and (((name in WRITES or name == "foreach_") and overlaps(x)) or x.numel() > 200):
            raise RuntimeError("torch leaves the result of such a write undefined.")
        if type(x) is torch.Tensor and name == "detach_" and x.requires_grad and any(y._base is x for y in values):
            raise RuntimeError("A DistTensor refuses to use these views after a write.")
        result = STEPS[name](x, alike[second % len(alike)], dim % max(x.ndim, 1))
        values += [] if result is x or not isinstance(result, torch.Tensor) else [result]
    if leaves[0].requires_grad:
        sum((value * numbered(value.shape)).sum() for value in values).backward()
    return [*(value.detach() for value in values), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def steps(kinds):
    return {"name": st.sampled_from(list(kinds)), "numbers": st.tuples(*[st.integers(0, 5)] * 3)}


class Programs(RuleBasedStateMachine):
    @initialize(
        data=st.data(),
        mesh=meshes(4),
        shape=st.sampled_from([(4, 3), (3, 3), (2, 3, 2), (5,), (1, 4)]),
        trains=st.sampled_from([(True, False), (True, True), (False, False)]),
    )
    def start(self, data, mesh, shape, trains):
        self.wholes, self.trains, self.mesh = [numbered(shape) - 3, numbered(shape) % 5], trains, mesh
        self.drawn, self.program = [data.draw(layouts(mesh, shape, ["sum"])) for _ in self.wholes], []

    def plain(self, program):
        return run(program, [x.clone().requires_grad_(on) for x, on in zip(self.wholes, self.trains, strict=True)])

    def attempt(self, name, numbers):
        try:
            self.plain([*self.program, (name, *numbers)])
        except (RuntimeError, IndexError, TypeError):
            return
        self.program.append((name, *numbers))

    @rule(**steps(VIEWS))
    def view(self, name, numbers):
        self.attempt(name, numbers)

    @rule(**steps(VIEWS | NEW_VALUES))
    def derive(self, name, numbers):
        self.attempt(name, numbers)

    @rule(**steps(WRITES))
    def write(self, name, numbers):
        self.attempt(name, numbers)

    @rule(**steps(SHAPE_CHANGES | REBINDINGS))
    def change_shape(self, name, numbers):
        if name in SHAPE_CHANGES or not any(self.trains):
            self.attempt(name, numbers)

    def distributed(self):
        inputs = zip(self.drawn, self.wholes, self.trains, strict=True)
        return [x.full() for x in run(self.program, [how.tensor(x).requires_grad_(on) for how, x, on in inputs])]

    def teardown(self):
        if getattr(self, "program", None):
            found = mw.simulate(self.distributed, self.mesh.size)
            torch.testing.assert_close(found, [self.plain(self.program)] * self.mesh.size, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_a_program_gives_the_plain_result():
    run_state_machine_as_test(Programs, settings=settings(stateful_step_count=20 if LONG else 12))
