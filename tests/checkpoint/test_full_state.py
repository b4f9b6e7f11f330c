"""`full_state_dict` gives what the unwrapped model's `state_dict` gives, and `torch.save` of shards points to it."""

import io
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import meshwright as mw
from tests.checkpoint.runs import Net, Peak, assert_identical, error_of, holding


class Counting(nn.BatchNorm1d):
    def get_extra_state(self):
        return {"calls": 3, "weight": [self.weight.detach()]}

    def set_extra_state(self, state):
        pass


def gathered(model, wrapper, sizes, rank):
    model = wrapper(model, mw.Mesh(sizes))
    model.blocks[2].running_mean += mw.rank()
    state = mw.full_state_dict(model, rank)
    with torch.no_grad():
        for x in (*model.parameters(), *model.buffers()):
            x.zero_()
    return state


def check(found, model, rank):
    assert [bool(state) for state in found] == [rank in (None, other) for other in range(len(found))]
    for state in filter(None, found):
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
        assert list(state) == list(model.state_dict()) and state._metadata == model.state_dict()._metadata
        assert state["head.weight"] is state["embedding.weight"]
        tensors = [*state.pop("blocks.2._extra_state")["weight"], *state.values()]
        assert {(type(x), x.requires_grad) for x in tensors} == {(torch.Tensor, False)}


@pytest.mark.parametrize("rank", [None, 0, 2])
@pytest.mark.parametrize(
    ("wrapper", "sizes"),
    [(mw.fully_shard, {"fsdp": 4}), (mw.parallelize, {"dp": 4}), (mw.parallelize, {"cp": 2, "tp": 2})],
)
def test_it_is_a_copy_of_the_whole_state_with_the_first_ranks_buffers(wrapper, sizes, rank):
    check(mw.simulate(gathered, 4, model := Net(norm=Counting), wrapper, sizes, rank), model, rank)


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("rank", [None, 1])
def test_on_real_processes(four_processes, rank):
    model = Net(norm=Counting)
    check(four_processes(gathered, model, mw.fully_shard, {"dp": 2, "fsdp": 2}, rank), model, rank)


def test_a_plain_model_needs_no_other_rank():
    found = mw.simulate(mw.full_state_dict, 2, model := Net(), 1)
    assert found[0] == {} and list(mw.full_state_dict(torch.compile(model))) == list(model.state_dict())
    assert_identical(found[1], model.state_dict())
    assert mw.full_state_dict(model)["scale"].data_ptr() != model.scale.data_ptr()


def test_a_rank_that_gets_nothing_holds_no_whole_tensor():
    def program(model):
        mw.fully_shard(model, mw.Mesh({"fsdp": 2}))
        with Peak() as memory:
            mw.full_state_dict(model, rank=0)
        return memory.peak

    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
    peaks, size = mw.simulate(program, 2, model), model[0].weight.nbytes
    assert peaks[0] <= 9 * size and peaks[1] < size


def test_mistakes_are_named_on_all_ranks():
    def program():
        model = mw.fully_shard(Net(), mw.Mesh({"fsdp": 2}))
        return [error_of(mw.full_state_dict, model, rank) for rank in (2, True, mw.rank())]

    for outside, flag, differing in mw.simulate(program, 2):
        assert "model's ranks, [0, 1], not 2" in outside and "must be an integer, not True" in flag
        assert 'disagree on what to gather: for "rank"' in differing
    assert '"x" came from meta' in error_of(mw.full_state_dict, holding(x=torch.ones(1, device="meta")))
    with pytest.raises(TypeError, match="takes a Module, not OrderedDict"):
        mw.full_state_dict(Net().state_dict())


def warnings_of_storing(folder):
    model, file = mw.fully_shard(nn.Linear(4, 8), mw.Mesh({"fsdp": 4})), io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        mw.save(folder / "ours", model)
        dcp.save(model.state_dict(), checkpoint_id=folder / "torch")
        pickle.dumps(model.state_dict())
        torch.save([mw.full_state_dict(model), mw.ones(2, mw.Layout(mw.Mesh({"dp": 4}), "_"))], io.BytesIO())
        if mw.rank() == 0:
            torch.save(model.state_dict(), file)
            assert torch.load(io.BytesIO(file.getvalue()))["weight"].to_local().shape == (2, 4)
    return [(warning.filename, str(warning.message)) for warning in caught if "shard" in str(warning.message)]


def test_torch_save_of_shards_warns_once_and_nothing_else_does(four_processes, tmp_path):
    [(file, text)], *others = four_processes(warnings_of_storing, tmp_path)
    assert file == __file__ and others == [[]] * 3
    assert "only rank 0's shard" in text and "mw.save(" in text and "mw.full_state_dict(" in text
