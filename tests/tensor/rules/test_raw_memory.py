"""torch's functions that read a tensor's memory without dispatch give the whole value, or an error of ours."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils._pytree import tree_map

import meshwright as mw
from tests.layouts import numbered, on

pytestmark = pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning", "ignore::UserWarning")


def values(*shape):
    return numbered(shape, torch.float32) + 1


def ints(*numbers):
    return torch.tensor(numbers)


def recurrent(kind, place):
    x = place(values(4, 2, 3) / 9).requires_grad_()
    packed = rnn.pack_padded_sequence(x, place(ints(2, 4)), enforce_sorted=False)
    out, _ = rnn.pad_packed_sequence(kind(3, 2)(packed)[0])
    return out, *torch.autograd.grad(out.square().sum(), x)


def same_memory(x):
    return [x.is_set_to(y) for y in (x, x.detach(), x[1:], x.clone())]


# Each takes the function that lays a tensor out.
WHOLE_VALUE = {
    "tensor": lambda place: torch.tensor(place(values(4))),
    "tensor of a list": lambda place: torch.tensor([place(values(4)).sum(), place(values(1))]),
    "tensor of integers": lambda place: torch.as_tensor([place(ints(1, 2)).sum(), 3]),
    "tensor of flags": lambda place: torch.tensor([place(ints(1, 0)).bool().any()]),
    "legacy constructor": lambda place: torch.Tensor([place(values(4)).sum()]),
    "asarray": lambda place: torch.asarray(place(values(4)), copy=True),
    "as_subclass": lambda place: place(values(4)).as_subclass(torch.Tensor),
    "numpy": lambda place: np.array(place(values(4))),
    "set_": lambda place: values(2).set_(place(values(4))),
    "set_ to a part": lambda place: values(2).set_(place(values(4)), 1, (2,), (2,)),
    "set_ to a storage": lambda place: place(values(2)).set_(values(5).untyped_storage()),
    "is_set_to": lambda place: same_memory(place(values(4))),
    "tensor_split": lambda place: torch.tensor_split(values(4), place(ints(1, 2))),
    "LSTM": lambda place: recurrent(nn.LSTM, place),
    "GRU": lambda place: recurrent(nn.GRU, place),
    "RNN": lambda place: nn.RNN(3, 2)(rnn.PackedSequence(place(values(6, 3)), place(ints(2, 2, 1, 1))))[0].data,
    "ctc_loss": lambda place: F.ctc_loss(
        place(values(4, 2, 3)).log_softmax(2), place(ints(1, 2, 1)), place(ints(4, 4)), place(ints(2, 1))
    ),
    "stft": lambda place: torch.stft(place(values(2, 16)), 4, return_complex=True),
    "sparse result": lambda place: place(values(2, 2)).to_sparse_csr().to_dense(),
    "sparse operand": lambda place: values(2, 2).to_sparse_csr() @ place(values(2, 2)),
    "sparse constructor": lambda place: torch.sparse_coo_tensor(place(ints([0, 2])), place(values(2))).to_dense(),
    "nested": lambda place: torch.nested.nested_tensor([place(values(2)), place(values(3))]).to_padded_tensor(0),
    "quantized": lambda place: torch.quantize_per_tensor(place(values(4)), 0.5, 0, torch.qint8).dequantize(),
    "choose_qparams_optimized": lambda place: torch.choose_qparams_optimized(place(values(4)), 4, 10, 0.5, 4),
    "vmap": lambda place: torch.vmap(lambda row: row.softmax(0))(place(values(4, 3)).T),
    "vmap of a closure": lambda place: torch.vmap(F.linear, (0, None))(values(4, 2, 3), place(values(2, 3))),
    "grad": lambda place: torch.func.grad(lambda x: torch.addmm(x, x, x).square().mean())(place(values(3, 3))),
    "grad of a closure": lambda place: torch.func.grad(lambda x, w: (x @ w).sum())(values(4, 3), place(values(3, 2))),
    "jacrev": lambda place: torch.func.jacrev(torch.sin)(place(values(3))),
}

REFUSED = {
    "data_ptr": lambda x: x.data_ptr(),
    "untyped_storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "storage": lambda x: x.storage(),
    "share_memory_": lambda x: x.share_memory_(),
    "apply_": lambda x: x.apply_(abs),
    "map_": lambda x: values(4).map_(x, max),
    "map2_": lambda x: x.map2_(x, x, max),
    "__dlpack__": torch.from_dlpack,
    "to_dlpack": lambda x: torch.utils.dlpack.to_dlpack(x),
    "Parameter too": lambda x: x.as_subclass(nn.Parameter),
    "sparse, nested or quantized": lambda x: x.add_(values(4).to_sparse()),
    "fbgemm_linear_quantize_weight": lambda x: torch.fbgemm_linear_quantize_weight(x.view(2, 2)),
    "torch.func": lambda x: torch.func.grad(lambda y: mw.distribute(y, x.layout).sum())(values(4)),
}


def gathered(result):
    return tree_map(lambda x: x.detach().full() if isinstance(x, mw.DistTensor) else x, result)


def compare(cases, ranks):
    for name, case in cases.items():
        torch.manual_seed(0)
        found = gathered(case(lambda x: mw.distribute(x, on({"x": ranks}, "x"))))
        torch.manual_seed(0)
        torch.testing.assert_close(found, case(torch.clone), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("name", WHOLE_VALUE)
def test_it_gives_the_whole_value(name):
    mw.simulate(lambda: compare({name: WHOLE_VALUE[name]}, 2), 2)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(name):
    with pytest.raises(mw.UnsupportedError, match=name):
        mw.simulate(lambda: REFUSED[name](mw.distribute(values(4), on({"x": 2}, "x"))), 2)


def test_cpp_code_that_takes_the_address_raises_and_does_not_crash():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        mw.simulate(lambda: torch._C._to_dlpack(mw.ones((4,), on({"x": 2}, "x"))), 2)


def dual_linear(place):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(place(values(4, 3)), place(values(4, 3).sin()))
        return tuple(forward_ad.unpack_dual(F.linear(x, place(values(3, 2)).T).softmax(0)))


def test_simulated_ranks_cannot_share_forward_mode():
    with pytest.raises(mw.UnsupportedError, match="one level for the whole process"):
        mw.simulate(lambda: compare({"dual": dual_linear}, 2), 2)
    torch.testing.assert_close(dual_linear(torch.clone), mw.simulate(dual_linear, 2, torch.clone)[0])


def on_real_processes():
    """Simulated ranks would share torch's one level of forward-mode autograd, and have no process group."""
    jvp = lambda place: torch.func.jvp(lambda x: (x @ x.T).mean(0), (place(values(5, 3)),), (place(values(5, 3)),))  # noqa: E731
    compare({"jvp": jvp, "dual": dual_linear, "LSTM": WHOLE_VALUE["LSTM"]}, 4)
    x = mw.distribute(values(4), on({"x": 4}, "x"))
    with forward_ad.dual_level(), pytest.raises(mw.UnsupportedError, match="forward-mode"):
        forward_ad.make_dual(x, x).full()
    with pytest.raises(mw.UnsupportedError, match="distributed's allreduce_"):
        torch.distributed.all_reduce(x)
    torch.distributed.all_reduce(total := x.sum())
    view = x[::2]
    x.mul_(2)
    return total.item(), view.tolist()


def test_forward_mode_and_collectives(four_processes):
    assert four_processes(on_real_processes) == [(40, [2, 6])] * 4


def test_to_dlpack_can_be_pickled():
    assert pickle.loads(pickle.dumps(torch.to_dlpack)) is torch.to_dlpack
