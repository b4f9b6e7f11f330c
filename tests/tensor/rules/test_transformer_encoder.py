"""`nn.TransformerEncoder` in inference has what torch's nested tensors leave at padded positions."""

import pickle

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.layouts import on

pytestmark = pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning", "ignore::UserWarning")

AT_THE_END = torch.arange(5) >= torch.tensor([[5], [2], [4], [1]])


def encoder(norm, **options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, dropout=0.0)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8) if norm else None, **options).eval()
    if norm:
        nn.init.normal_(model.norm.bias)
    return model


@pytest.mark.parametrize("way", ["parallelize", "fully_shard", "input"])
@pytest.mark.parametrize(
    ("norm", "padding", "options", "grad"),
    [
        (False, AT_THE_END, {}, False),
        (True, AT_THE_END, {}, False),
        (True, AT_THE_END, {}, True),
        (False, AT_THE_END.flip(1), {}, False),
        (True, AT_THE_END.flip(1), {"mask_check": False}, False),
        (False, AT_THE_END, {"enable_nested_tensor": False}, False),
    ],
)
def test_padded_positions_are_as_on_one_device(way, norm, padding, options, grad):
    def program(model, x, way):
        if way == "input":
            x = mw.distribute(x, on({"fsdp": 2}, "fsdp"))
        elif way:
            model = getattr(mw, way)(model, mw.Mesh({"fsdp": 2}))
        with torch.set_grad_enabled(grad):
            out = model(x, src_key_padding_mask=padding).detach()
        return out.full() if isinstance(out, mw.DistTensor) else out

    model, x = encoder(norm, **options), torch.randn(4, 5, 8)
    torch.testing.assert_close(mw.simulate(program, 2, model, x, way), [program(model, x, None)] * 2)


def test_a_plain_encoder_still_compiles_and_scripts():
    model, x = encoder(True, enable_nested_tensor=False), torch.randn(4, 5, 8)
    for compiled in (torch.compile(model, backend="eager", fullgraph=True), torch.jit.script(model)):
        torch.testing.assert_close(compiled(x, None, AT_THE_END), model(x, None, AT_THE_END))


def test_a_plain_call_can_be_pickled_and_takes_any_keyword():
    encoder, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1), torch.ones(1, 2, 4)
    assert torch.equal(pickle.loads(pickle.dumps(encoder.__call__))(x), encoder(x))
    encoder.forward = lambda encoder: encoder
    assert encoder(encoder=3) == 3
