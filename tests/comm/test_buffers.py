"""The pool reuses CPU memory only once no tensor has it, and does not keep idle memory for ever."""

import weakref

import torch

from meshwright.comm.buffers import BufferPool, new_buffer


def megabyte():
    return new_buffer(torch.empty(0), (2**18,))


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    with BufferPool().activated():
        view = megabyte()[1:]
        storage = weakref.ref(view.untyped_storage())
        other = megabyte()
        assert other.untyped_storage() is not storage()
        del view
        assert megabyte().untyped_storage() is storage()


def test_idle_memory_is_freed_after_some_steps():
    pool = BufferPool()
    with pool.activated():
        storage = weakref.ref(megabyte().untyped_storage())
    pool.age()
    assert storage() is not None
    for _ in range(10):
        pool.age()
    assert storage() is None
