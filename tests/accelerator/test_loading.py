"""What a trainer does on a device: it shards a model on the CPU, moves the shards, and joins the batch there."""

import torch
from torch.utils.data import DataLoader

import meshwright as mw
from meshwright.integrations.loading import JoinedLoader, split_loader
from tests.accelerator.device import DEVICE
from tests.integrations.loading.test_loading import LENGTHS
from tests.parallel.training import assert_same_training, tiny_llama, train


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def loader():
    return DataLoader([torch.arange(1, length + 2) for length in LENGTHS[:5]], 5, collate_fn=padded)


def on_all_ranks(model, device):
    def program(model):
        mesh = mw.Mesh({"fsdp": 2, "tp": 2})
        mw.parallelize(model, mesh).to(device)
        [batch] = JoinedLoader(split_loader(loader(), mesh), mesh, torch.device(device))
        assert {x.to_local().device.type for x in (*batch.values(), *model.parameters())} == {device}
        losses, gradients = train(model, **batch)
        return losses, {name: x.cpu() for name, x in gradients.items()}

    return mw.simulate(program, 4, model)


def test_a_model_that_is_moved_after_sharding_trains_on_a_joined_batch(on_device):
    model = tiny_llama(use_cache=False)
    found = on_device(on_all_ranks, model, DEVICE)
    assert_same_training(found[0], train(model, **next(iter(loader()))))
