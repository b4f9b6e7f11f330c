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


def text_beside_images(config):
    return {"input_ids": text()["input_ids"], "pixel_values": images(config)["pixel_values"], "return_loss": True}


def text_with_images(config):
    """Each row has an image, which becomes four tokens."""
    ids = text()["input_ids"]
    ids[0, 1:5] = ids[1, 6:10] = config.image_token_id
    side = config.vision_config.image_size
    batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(ROWS, 3, side, side)}
    # These mark the tokens that attend to each other in both directions.
    return batch | (
        {"token_type_ids": (ids == config.image_token_id).long()} if hasattr(config, "mm_tokens_per_image") else {}
    )


def text_with_patches(config):
    """The first row has one image and the second has two, all of different sizes. Four patches become a token."""
    ids, vision = text()["input_ids"], config.vision_config
    ids[0, 1:7] = ids[1, 2:6] = ids[1, 8:10] = config.image_token_id
    grids = torch.tensor([[1, 4, 6], [1, 4, 4], [1, 2, 4]])
    patches = torch.randn(int(grids.prod(1).sum()), 3 * vision.temporal_patch_size * vision.patch_size**2)
    kinds = (ids == config.image_token_id).int()
    return {
        "input_ids": ids,
        "labels": ids,
        "pixel_values": patches,
        "image_grid_thw": grids,
        "mm_token_type_ids": kinds,
    }


def spectrograms(config):
    features = torch.randn(ROWS, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "labels": text()["labels"]}


def sounds(config):
    return {"input_values": torch.randn(ROWS, 280), "labels": text()["labels"][:, :5]}


def noisy_images():
    import diffusers

    model = diffusers.DiTTransformer2DModel(4, 8, 4, num_layers=2, sample_size=8, num_embeds_ada_norm=10)
    conditions = {"timestep": torch.randint(1000, (ROWS,)), "class_labels": torch.randint(10, (ROWS,))}
    return model, {"hidden_states": torch.randn(ROWS, 4, 8, 8), **conditions}


def noisy_patches_and_prompts():
    import diffusers

    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 24, "axes_dims_rope": (2, 2, 4)}
    layers = {"num_layers": 2, "num_single_layers": 2, "attention_head_dim": 8, "num_attention_heads": 4}
    return diffusers.FluxTransformer2DModel(in_channels=8, **layers, **sizes), {
        "hidden_states": torch.randn(ROWS, 16, 8),
        "encoder_hidden_states": torch.randn(ROWS, LENGTH, 24),
        "pooled_projections": torch.randn(ROWS, 24),
        "timestep": torch.rand(ROWS),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(LENGTH, 3),
    }


TYPES = dict.fromkeys(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, (hf.AutoModelForCausalLM, text))
"""It maps each model type to its auto class, and to the function that makes a batch from its config.

diffusers has no auto classes that build from a type, so for its models the function makes the model too.
"""
TYPES |= dict.fromkeys(["bert", "roberta", "modernbert", "deberta-v2", "distilbert"], (hf.AutoModelForMaskedLM, text))
TYPES |= dict.fromkeys(["bart", "t5"], (hf.AutoModelForSeq2SeqLM, text_to_text))
TYPES |= dict.fromkeys(["clip", "siglip"], (hf.AutoModel, text_beside_images))
TYPES |= dict.fromkeys(["gemma3", "llava"], (hf.AutoModelForImageTextToText, text_with_images))
TYPES |= dict.fromkeys(["qwen2_5_vl", "qwen3_vl"], (hf.AutoModelForImageTextToText, text_with_patches))
TYPES |= {"vit": (hf.AutoModelForImageClassification, images)}
TYPES |= {"wav2vec2": (hf.AutoModelForCTC, sounds), "whisper": (hf.AutoModelForSpeechSeq2Seq, spectrograms)}
TYPES |= {"dit": (None, noisy_images), "flux": (None, noisy_patches_and_prompts)}


def build(kind):
    """Return a tiny model with random weights and a batch for it, both the same on each call."""
    auto, make = TYPES[kind]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, batch = (_from_config(auto, config := tiny_config(kind)), make(config)) if auto else make()
        for parameter in model.parameters():  # Zeros and ones would hide a mistake.
            if parameter.is_floating_point():
                parameter.data += 0.1 * torch.randn_like(parameter)
        return model.train(), batch


def _from_config(auto, config):
    with torch.device("meta"):
        if (count := auto.from_config(copy.deepcopy(config)).num_parameters()) > 3_000_000:
            raise ValueError(f"The tiny config leaves {count:,} parameters; see sizes.py.")
    return auto.from_config(config, dtype=torch.float32)
