"""Which model types the sweep runs, the class that builds each, and a batch for it."""

import copy

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.model_sweep.sizes import VOCABULARY, tiny_config

ROWS, LENGTH = 2, 13


def text(config=None):
    ids = torch.randint(32, VOCABULARY, (ROWS, LENGTH))  # The smaller ids are special tokens.
    return {"input_ids": ids, "labels": ids}


def text_to_text(config):
    return {"input_ids": text()["input_ids"], "labels": text()["labels"]}


def images(config):
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.arange(ROWS) % 2}


TYPES = dict.fromkeys(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, (hf.AutoModelForCausalLM, text))
"""It maps each model type to its auto class, and to the function that makes a batch from its config."""
TYPES |= dict.fromkeys(["bert", "roberta", "modernbert", "deberta-v2", "distilbert"], (hf.AutoModelForMaskedLM, text))
TYPES |= dict.fromkeys(["bart", "t5"], (hf.AutoModelForSeq2SeqLM, text_to_text))
TYPES |= {"vit": (hf.AutoModelForImageClassification, images)}


def build(kind):
    """Return a tiny model with random weights and a batch for it, both the same on each call."""
    auto, make_batch = TYPES[kind]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = tiny_config(kind)
        with torch.device("meta"):
            if (count := auto.from_config(copy.deepcopy(config)).num_parameters()) > 3_000_000:
                raise ValueError(f"The tiny config leaves {count:,} parameters; see sizes.py.")
        model = auto.from_config(config, dtype=torch.float32).train()
        for parameter in model.parameters():  # Zeros and ones would hide a mistake.
            if parameter.is_floating_point():
                parameter.data += 0.1 * torch.randn_like(parameter)
        return model, make_batch(config)
