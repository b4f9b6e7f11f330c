"""The oracle is what diffusers itself writes and reads."""

import copy

import diffusers
import peft
import pytest
import torch
from diffusers.configuration_utils import register_to_config
from safetensors.torch import load_file, save_file
from torch import nn

import meshwright as mw
from tests.checkpoint.runs import assert_identical

MESH = mw.Mesh({"fsdp": 2})
WEIGHTS = "diffusion_pytorch_model.safetensors"


class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin):
    @register_to_config
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))

    def forward(self, x):
        return self.layers(x)


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)


def on_meta(model):
    with torch.device("meta"):
        return type(model).from_config(model.config)


def load_and_export(empty, source, target, size):
    mw.load(source, model := mw.fully_shard(copy.deepcopy(empty), mw.Mesh({"fsdp": mw.world_size()})))
    mw.export(target, model, max_file_size=size)


@pytest.mark.parametrize("size", [pytest.param(10**9, marks=pytest.mark.slow), 30_000])
def test_load_reads_what_diffusers_writes_and_diffusers_opens_the_export(tmp_path, size):
    (model := unet()).save_pretrained(tmp_path / "theirs", max_shard_size=size)
    mw.simulate(load_and_export, 2, on_meta(model), tmp_path / "theirs", tmp_path / "ours", size)
    assert_identical(diffusers.UNet2DModel.from_pretrained(tmp_path / "ours").state_dict(), model.state_dict())
    assert (tmp_path / "ours" / WEIGHTS).exists() == (size == 10**9)
    assert (tmp_path / "ours" / "config.json").read_text() == (tmp_path / "theirs" / "config.json").read_text()


@pytest.mark.long
def test_so_it_is_on_real_processes(tmp_path, four_processes):
    (model := unet()).save_pretrained(tmp_path / "theirs")
    four_processes(load_and_export, on_meta(model), tmp_path / "theirs", tmp_path / "ours", 30_000)
    assert_identical(diffusers.UNet2DModel.from_pretrained(tmp_path / "ours").state_dict(), model.state_dict())


def test_an_index_counts_before_a_file_that_an_earlier_save_has_left(tmp_path):
    Denoiser().save_pretrained(tmp_path)
    Denoiser().save_pretrained(tmp_path, max_shard_size=100)
    assert (tmp_path / WEIGHTS).exists()
    mw.load(tmp_path, model := Denoiser())
    assert_identical(model.state_dict(), Denoiser.from_pretrained(tmp_path).state_dict())


def test_old_names_of_attention_weights_and_of_the_file_are_read(tmp_path):
    state = (model := unet()).state_dict()
    save_file({name.replace(".to_q.", ".query."): x for name, x in state.items()}, tmp_path / "model.safetensors")
    assert load_file(tmp_path / "model.safetensors").keys() != state.keys()
    mw.load(tmp_path, found := unet())
    assert_identical(found.state_dict(), model.state_dict())


def test_a_model_with_lora_loads_its_base_and_exports_its_adapter(tmp_path):
    (base := Denoiser()).save_pretrained(tmp_path / "base")
    config, x = peft.LoraConfig(r=2, target_modules=["layers.1"], init_lora_weights=False), torch.randn(3, 4)
    empty = peft.inject_adapter_in_model(config, on_meta(base))

    def program():
        mw.load(tmp_path / "base", model := mw.parallelize(copy.deepcopy(empty), MESH))
        mw.export(tmp_path / "adapter", model)
        return model(x).full()

    found = mw.simulate(program, 2)[0]
    assert not torch.allclose(found, base(x))
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(x), found)


class Tunable(Denoiser, diffusers.loaders.PeftAdapterMixin):
    pass


def test_save_lora_adapter_names_a_way_to_the_file_that_diffusers_opens(tmp_path):
    base, x = Tunable(), torch.randn(3, 4)
    model, opened = copy.deepcopy(base), copy.deepcopy(base)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["layers.0"], init_lora_weights=False))

    def program(model):
        with pytest.raises(mw.UnsupportedError, match=r"save_lora_adapter cannot.*mw\.export"):
            mw.parallelize(model, MESH).save_lora_adapter(tmp_path / "shards", safe_serialization=False)
        mw.export(tmp_path / "peft", model)

    mw.simulate(program, 2, model)
    peft.PeftModel.from_pretrained(base, tmp_path / "peft")
    base.save_lora_adapter(tmp_path / "lora")
    opened.load_lora_adapter(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors", prefix=None)
    torch.testing.assert_close(opened(x), model(x))
