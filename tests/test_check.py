import pytest
import torch
from torch import nn

import meshwright as mw
from tests.parallel.families import batch_for, build

TP = mw.Mesh({"tp": 2})


@pytest.mark.parametrize(
    ("family", "changes", "options", "reference"),
    [
        ("GptOss", {}, {}, "one device"),
        ("BERT", {}, {}, "one device"),
        ("GPT-2", {"attn_pdrop": 0.3}, {}, "a mesh of one rank"),
        ("Llama", {}, {"compute_dtype": torch.bfloat16}, "a mesh of one rank"),
    ],
)
def test_a_right_model_passes_and_is_left_as_it_was(family, changes, options, reference):
    model, batch = build(family, **changes).float(), batch_for(family)
    report = mw.check(lambda: model, batch, mw.Mesh({"tp": 2}, [2, 1]), **options)
    assert report and (report.reference, report.first_difference, report.fallbacks) == (reference, None, [])
    assert [x.bytes_received for x in report.reshards] == sorted(
        (x.bytes_received for x in report.reshards), reverse=True
    )
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    assert reference != "one device" or report.expected_loss == model(**batch).loss.item()


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    return lambda: nn.Sequential(nn.Linear(4, 6), Applying(function), nn.Linear(6, 4))


@torch.library.custom_op("meshwright_tests::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


centred.register_fake(torch.empty_like)
centred.register_autograd(lambda _, grad: grad - grad.mean(-1, keepdim=True))


def test_a_fallback_is_listed_and_a_planted_wrong_rule_is_caught():
    right = mw.check(around(centred), torch.randn(3, 4), TP)
    assert right and right.fallbacks == ["meshwright_tests.centred.default"]
    mw.register_rule(centred, "rows columns -> rows columns")
    wrong = mw.check(around(centred), torch.randn(3, 4), TP)
    assert not wrong and wrong.first_difference.name == "1" and wrong.worst_gradient.error > 0.01
    assert "DIFFERENT from one device" in str(wrong) and "first output that differs: 1, by" in str(wrong)


@pytest.mark.parametrize(("result", "right"), [("_ | sum(tp)", True), ("_", False)])
def test_a_local_map_with_a_missing_reduction_is_caught(result, right):
    total = mw.local_map(lambda x: x.square().sum(1, keepdim=True), mw.Layout(TP, "_, tp"), mw.Layout(TP, result))
    report = mw.check(around(lambda x: x / total(x)), (torch.randn(3, 4),), TP)
    assert bool(report) == right
    assert (report.first_difference and report.first_difference.name) == (None if right else "1")


def test_a_fault_in_backward_alone_names_a_gradient_and_no_output():
    def doubled_on_a_mesh(x):
        return 2 * x - x.detach() if isinstance(x, mw.DistTensor) else x

    report = mw.check(around(doubled_on_a_mesh), torch.randn(3, 4), TP)
    assert not report and report.first_difference is None
    assert report.worst_gradient.name.startswith("0.") and report.worst_gradient.error == pytest.approx(1, rel=1e-3)


def test_nan_on_the_mesh_alone_fails():
    report = mw.check(around(lambda x: x * torch.nan if isinstance(x, mw.DistTensor) else x), torch.randn(3, 4), TP)
    assert not report and report.first_difference == ("1", torch.inf)


def test_bad_arguments_are_named():
    with pytest.raises(mw.LayoutError, match="a function that builds the model"):
        mw.check(nn.Linear(2, 2), torch.ones(2, 2), TP)
    with pytest.raises(mw.LayoutError, match="must return a Module"):
        mw.check(lambda: None, torch.ones(2, 2), TP)


def test_a_loss_that_differs_is_reported_although_the_gradients_are_equal():
    class Offset(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum() + 100 * isinstance(x, mw.DistTensor)

    report = mw.check(lambda: Offset(3, 2), torch.randn(4, 3), mw.Mesh({"fsdp": 2}))
    assert not report and report.worst_gradient.error < 1e-6
    assert report.loss - report.expected_loss == pytest.approx(100)
