"""Small models with adapters, which the tests of this folder share."""

import copy
import zlib

import peft
import torch

from tests.parallel.training import tiny_llama

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def with_lora(model, trained=True, name="default", **options):
    """Add an adapter. A `trained` one has no zeros, so that every path of the gradient counts."""
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    for key, x in model.named_parameters():
        if trained and name in key.split("."):
            values = torch.randn(x.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
            x.detach().copy_(0.1 * values + ("magnitude" in key))
    return model


def two_adapters(base=None, trained=True, **options):
    model = with_lora(copy.deepcopy(base) if base else tiny_llama(), trained, **options)
    return with_lora(model, trained, "ref", target_modules=["q_proj"], r=3)
