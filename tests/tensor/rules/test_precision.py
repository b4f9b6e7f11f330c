"""In 16 bits, a sharded operator is about as close to float64 as it is on one device."""

import pytest
import torch
from torch.nn import functional as F

import meshwright as mw
from meshwright.base.torch_compat import orthogonalised
from tests.layouts import on


def errors(program, notation, dtype=torch.bfloat16, exact=None):
    """Return the relative errors against float64 on two ranks and on one device. All get the same rounded inputs."""

    def run(place):
        torch.manual_seed(0)
        out = program(lambda x: place(x.to(dtype))).detach()
        return (out.full() if isinstance(out, mw.DistTensor) else out).double()

    exact = run(torch.Tensor.double) if exact is None else exact
    found = mw.simulate(run, 2, lambda x: mw.distribute(x, on({"x": 2}, notation)))[0]
    return [((x - exact).norm() / exact.norm()).item() for x in (found, run(torch.clone))]


@pytest.mark.parametrize("notation", ["x", "_, x"])
@pytest.mark.parametrize("shape", [(64, 128), (128, 64)])
def test_newton_schulz_operator_by_operator(shape, notation):
    """Other libraries' Muons run this way."""

    def update(place):
        return orthogonalised(place(torch.randn(shape)), (3.4445, -4.775, 2.0315), 5, 1e-7)

    torch.manual_seed(0)
    x = torch.randn(shape).double()
    x = x / x.norm()
    for _ in range(5):
        x = 3.4445 * x + (-4.775 * (gram := x @ x.T) + 2.0315 * gram @ gram) @ x
    sharded, alone = errors(update, notation, torch.float32, x)
    assert sharded < 1.2 * alone < 0.03


@pytest.mark.parametrize("inner", [8, 64])
def test_the_factors_of_a_product_with_a_bias_are_not_rounded(inner):
    def program(place):
        left, right = torch.randn(16, inner), torch.randn(inner, 16)
        return torch.addmm(place(left @ right), place(left), place(right), beta=-2.1, alpha=2.0315)

    sharded, alone = errors(program, "x")
    assert sharded < 1.1 * alone


@pytest.mark.parametrize("notation", ["x", "_, x"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_mean_loss_is_rounded_once_although_its_sum_would_overflow(notation, weighted):
    def program(place):
        scores, targets = (
            place(-torch.rand(9000, 4) - 20),
            torch.randint(4, (9000,)).where(torch.rand(9000) < 0.9, -100),
        )
        return F.nll_loss(scores, targets, torch.tensor([1, 2, 3, 4], dtype=scores.dtype) if weighted else None)

    assert errors(program, notation, torch.float16)[0] < 2**-11


def test_running_statistics_are_rounded_once():
    def program(place):
        mean, variance = (place(torch.rand(512) + 1) for _ in range(2))
        F.batch_norm(place(torch.randn(4, 512)), mean, variance, training=True, momentum=0.1)
        return variance

    sharded, alone = errors(program, "x")
    assert sharded < 1.1 * alone


@pytest.mark.parametrize("activation", [F.silu, F.mish])
def test_activations_round_their_gradients_as_on_one_device(activation):
    def gradient(place):
        x = place(torch.randn(64, 32)).requires_grad_()
        return torch.autograd.grad(activation(x), x, place(torch.randn(64, 32)))[0]

    sharded, alone = errors(gradient, "x")
    assert sharded == alone
