"""Small tensors share a message, however each of its two ends has laid them out in memory."""

import pytest
import torch

import meshwright as mw
from meshwright.comm.buffers import bytes_of
from meshwright.comm.communicator import CPU, Group
from meshwright.comm.p2p import post

PAIRS = {
    "end to end": lambda x: x.unbind(),
    "in reverse": lambda x: x.unbind()[::-1],
    "with a gap": lambda x: torch.stack([x[0], x[0], x[1]]).unbind()[::2],
    "apart, at following offsets": lambda x: (x[0], x.clone()[1]),
    "strided": lambda x: x.mT.contiguous().mT.unbind(),
    "channels last": lambda x: [part.contiguous(memory_format=torch.channels_last) for part in x],
    "conjugate": lambda x: x.conj().unbind(),
}


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e5m2, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_pair_arrives_in_one_message_from_any_memory_into_any(dtype, grad_mode):
    whole = (torch.arange(48.0) % 7 * (1 + 2j if dtype.is_complex else 1)).view(2, 2, 2, 3, 2).to(dtype)

    def program():
        peer = 1 - mw.rank()
        for source in PAIRS.values():
            for target in PAIRS.values():
                sent, received, before = source(whole), target(torch.zeros_like(whole)), mw.counters()
                with torch.set_grad_enabled(grad_mode):
                    post([(peer, x) for x in sent], [(peer, x) for x in received], ("pair",), Group((0, 1), CPU))()
                assert [x.tolist() for x in received] == [x.tolist() for x in sent]
                moved = mw.counters() - before
                assert (moved.messages_sent, moved.bytes_sent) == (1, whole.nbytes)

    mw.simulate(program, 2)


def test_only_tensors_of_one_dtype_that_lie_end_to_end_need_no_copy():
    whole = torch.zeros(2, 2, 2, 3, 2, dtype=torch.complex64)
    assert [name for name, pair in PAIRS.items() if bytes_of(pair(whole)) is not None] == ["end to end"]
    assert bytes_of(whole.unbind()).data_ptr() == whole.data_ptr()
    assert bytes_of([whole[0], whole[1].view(torch.int64)]) is None
