"""Random short programs with views and writes in place, against plain torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import meshes
from tests.layouts import layouts, numbered

# Each takes a tensor, one that broadcasts to it, and a dim. All keep whole numbers whole, so results are exact.
STEPS = {
    "transpose": lambda x, y, d: x.transpose(d, 0),
    "slice": lambda x, y, d: x.narrow(d, len(x.unbind(d)) // 3, (x.shape[d] + 1) // 2),
    "stride": lambda x, y, d: x[::2],
    "select": lambda x, y, d: x.select(d, -1).unsqueeze(0),
    "split": lambda x, y, d: x.chunk(2, d)[-1],
    "flatten": lambda x, y, d: x.reshape(-1),
    "fold": lambda x, y, d: x.reshape(2 - x.numel() % 2, -1),
    "add": lambda x, y, d: x + y,
    "sum": lambda x, y, d: x.sum(d, keepdim=True),
    "cat": lambda x, y, d: torch.cat([x, x * 2], d),
    "product": lambda x, y, d: x.reshape(len(x), -1) @ x.reshape(len(x), -1).T,
    "add_": lambda x, y, d: x.add_(y * 1),
    "add_number_": lambda x, y, d: x.add_(3),
    "scale_": lambda x, y, d: x.mul_(-2),
    "clamp_": lambda x, y, d: x.clamp_(min=1.5),
    "copy_": lambda x, y, d: x.copy_(y * 2),
    "assign": lambda x, y, d: x.__setitem__(-1, 5) or x,
}
numbers = st.integers(0, 11)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), numbers, numbers, numbers), min_size=1, max_size=6)


def run(program, leaves):
    values = [leaf * 1 for leaf in leaves]
    for name, first, second, dim in program:
        x = values[-1 - first % len(values)]
        alike = [y for y in values if y.shape == x.shape[-y.ndim :]]
        values.append(STEPS[name](x, alike[second % len(alike)], dim % x.ndim))
    # Only the newest value and those that own their memory: an older view may be stale, and would say so.
    read = [values[-1], *(value for value in values if not value._is_view())]
    sum((value * numbered(value.shape)).sum() for value in read).backward()
    return [*(value.detach() for value in read), *(leaf.grad for leaf in leaves)]


@pytest.mark.usefixtures("both_ways")
@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@given(st.data(), meshes(4), st.sampled_from([(4, 3), (2, 3, 2), (5,), (1, 4)]), programs)
def test_a_program_gives_the_plain_result_or_names_a_stale_view(data, mesh, shape, program):
    wholes = [numbered(shape) - 3, numbered(shape) % 5]
    drawn = [data.draw(layouts(mesh, shape, ["sum"])) for _ in wholes]
    try:
        expected = run(program, [whole.clone().requires_grad_() for whole in wholes])
    except RuntimeError:
        expected = None  # Such as a write to what backward needs.

    def distributed():
        leaves = [how.tensor(whole).requires_grad_() for how, whole in zip(drawn, wholes, strict=True)]
        return [x.full() for x in run(program, leaves)]

    try:
        found = mw.simulate(distributed, mesh.size)
    except mw.UnsupportedError as error:
        assert "has changed since" in str(error)
        assert any(name.endswith("_") or name == "assign" for name, *_ in program)
    except RuntimeError:
        assert expected is None
    else:
        torch.testing.assert_close(found, [expected] * mesh.size, rtol=0, atol=0)
