"""Ranks that compare digests must see every difference in the values, and none in how memory holds them."""

import torch

from meshwright.comm.fingerprint import digest


def test_tensors_with_equal_bytes_differ_by_their_shapes_and_dtypes():
    zeros = torch.zeros(2, 3)
    others = [zeros.view(3, 2), zeros.int(), zeros + torch.eye(2, 3), "text"]
    assert len({digest([x]) for x in (zeros, *others)}) == 5


def test_strides_and_lazy_conjugates_make_no_difference():
    x = torch.randn(3, 4, dtype=torch.complex64)
    assert digest([x.T.contiguous().T]) == digest([x]) == digest([x.conj().resolve_conj().conj()])
