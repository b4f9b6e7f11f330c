import random
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
from meshwright.comm.communicator import CPU, Group
from meshwright.comm.p2p import post
from tests.layouts import on


def meet(shape=(4,)):
    return mw.distribute(torch.ones(shape), on({"x": mw.world_size()}, "x")).full()


def test_results_come_back_in_rank_order():
    assert mw.simulate(lambda n: (mw.rank() * n, mw.world_size()), 3, 10) == [(0, 3), (10, 3), (20, 3)]
    assert (mw.rank(), mw.world_size()) == (0, 1)


def test_sixty_four_ranks():
    assert mw.simulate(lambda: meet((100,)).sum().item(), 64) == [100] * 64


def test_each_rank_keeps_its_own_state_across_waits():
    def program():
        torch.manual_seed(mw.rank())
        torch.set_default_dtype([torch.float32, torch.float64][mw.rank()])
        mw.distribute(torch.ones(4, dtype=torch.int8), on({"x": 2}, "x")).full()
        return torch.rand(2)

    before = torch.get_rng_state()
    results = mw.simulate(program, 2)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.get_default_dtype() == torch.float32
    for rank, dtype in enumerate([torch.float32, torch.float64]):
        assert torch.equal(results[rank], torch.rand(2, dtype=dtype, generator=torch.Generator().manual_seed(rank)))


def test_each_rank_draws_from_its_own_copy_of_pythons_and_numpys_generators():
    def draw():
        return random.random(), np.random.rand()

    assert mw.simulate(draw, 2) == [draw()] * 2


def test_ranks_that_wait_under_a_dispatch_mode_do_not_leave_torch_believing_that_one_is_on():
    def program():
        with FlopCounterMode(display=False):
            meet()
            inside = is_in_torch_dispatch_mode()
        meet()
        return inside, is_in_torch_dispatch_mode()

    assert mw.simulate(program, 3) == [(True, False)] * 3
    assert not is_in_torch_dispatch_mode()


def test_each_rank_gets_its_own_arguments():
    given = torch.zeros(())
    assert mw.simulate(lambda x: x.add_(1).item(), 2, given) == [1, 1]
    assert given == 0


def test_an_error_keeps_its_type_names_its_rank_and_leaves_no_thread():
    def program():
        if mw.rank() == 1:
            raise ValueError("bad batch")
        meet()

    threads = threading.active_count()
    with pytest.raises(ValueError, match=r"^rank 1: bad batch"):
        mw.simulate(program, 3)
    assert threading.active_count() == threads


def test_a_deadlock_is_reported_at_once():
    with pytest.raises(
        mw.CommunicationError, match=r"(?s)rank 0 waits for ranks \[1\].*all-gather.*\[1\] have returned"
    ):
        mw.simulate(lambda: meet() if mw.rank() == 0 else None, 2)


def test_a_lock_that_a_waiting_rank_holds_ends_at_the_timeout(monkeypatch):
    def program():
        with lock:
            meet()

    lock = threading.Lock()
    monkeypatch.setenv("MESHWRIGHT_TIMEOUT", "1")
    with pytest.raises(mw.CommunicationError, match=r"(?s)Rank 1 has kept the others waiting.*with lock"):
        mw.simulate(program, 2)


def test_different_calls_of_one_size_are_told_apart():
    with pytest.raises(mw.CommunicationError, match=r"(?s)not making the same call.*\(4, 3\)"):
        mw.simulate(lambda: meet([(4, 3), (2, 6)][mw.rank()]), 2)


def test_batches_run_in_order_as_on_nccl():
    def program():
        peer, pair = 1 - mw.rank(), Group((0, 1), CPU)
        sending = post([(peer, torch.ones(1))], [], ("test",), pair)
        post([], [(peer, torch.empty(1))], ("test",), pair)()
        sending()

    with pytest.raises(mw.CommunicationError, match="Deadlock"):
        mw.simulate(program, 2)


def test_a_mesh_larger_than_the_world_is_refused():
    with pytest.raises(mw.LayoutError, match="needs 2 ranks, but this program has 1"):
        mw.distribute(torch.ones(2), on({"x": 2}, "x"))
