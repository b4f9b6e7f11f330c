"""Shrinks a model type's default config to a tiny one, by the names of its fields."""

import copy
import dataclasses
import re

import transformers as hf

WIDTH, VOCABULARY, EXPERTS = 32, 132, 6

SIZES = {
    r"(unpadded_|pronunciation_|shape_|encoder_hash_byte_group_)?vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"(hidden|embedding|input_embedding|output_embedding|out_hidden|attention_hidden)_size|d_model|n_embd": WIDTH,
    r"(emb|embed|embedding|word_embed_proj|projection|ple_embed|shape_embed|pronunciation_embed)_dim": WIDTH,
    r"hidden_size_global|lru_width|projection_size|adapter_(in_dim|out_dim|input_size|output_size)": WIDTH,
    r"(moe|expert|shared|moe_shared_expert|shared_experts?)_(intermediate|ffn_hidden)_size": 24,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|dff|d_ff|dim_ff|d_inner|feed_forward_size|mamba_d_ssm": 64,
    r"index(er)?_(n|num)_heads": 32,  # With few, an indexer's ReLU gives ties, among which the choice is arbitrary.
    r"(swa_)?num_(key_value|kv)_heads|num_query_groups|kv_n_heads|linear_num_key_heads|(o|n|mamba_n)_groups": 2,
    r"mamba_(n|num)_heads": 8,
    r".*attention_heads|n_heads?|(linear_)?num_(value_)?heads": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 4,
    r".*head_dim|attention_head_size|d_head|dim_head|d_kv|kv_channels|mamba_d_head": 8,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size|.*state_size|mamba_d_state|d_rel": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|zero_expert_num|hc_(count|mult)": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|sliding_window_pattern": 1,
    r"(mamba_)?chunk_size|index_topk|indexer_budget|block_multiple_of|make_ngram_vocab_size_divisible_by": 4,
    r"index_(block_size|topk_blocks|compression|num_.*_tokens)|indexer_compress_ratio|hc_sinkhorn_iters": 2,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|index_pool_size|prompt_length": 6,
    r"max_position_embeddings|max_seq_len|n_positions|max_target_positions": 64,
    r"(hidden_)?layers_per_stack|num_layers_per_stack|n_(input|output|recurrent)_layers": 1,
    r"attn_layer_period|global_att(entio)?n_every_n_layers|layer_group_size|no_rope_layer_interval": 2,
    r"attn_layer_offset|moe_layer_end_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"image_size": 16,
    r"patch_size": 4,
}
"""The first pattern that matches the name of a positive integer gives its value."""

_HEADS = {"head_dim": 8, "num_key_value_heads": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
BY_TYPE = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "clip_vision_model": {"patch_size": 8},  # In Llava, each patch is a token of the text.
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "distilbert": {"dim": WIDTH, "hidden_dim": 64},
    "dory": {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3},
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {"1": {"qk_nope_head_dim": 4, "head_dim": 8}}, "head_dim": 8},
    "gemma3": {"mm_tokens_per_image": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_hidden_layers": 4, "H_cycles": 2, "L_cycles": 1, "L_bp_cycles": [1]},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": EXPERTS, "moe_topk": 2},
    "kolibri1_1": {
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "head_dim": 16,
        "num_attention_heads": 16,
        "index_num_heads": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": _HEADS,
    "nemotron": _HEADS,
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen2_5_vl_vision": {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"], "hash_seed": 0}
    | {"local_attn_chunk_length": 13},
    "t5": {"decoder_start_token_id": 0},
    "wav2vec2": {
        "conv_dim": [16, 16],
        "conv_kernel": [10, 3],
        "conv_stride": [5, 4],
        "num_feat_extract_layers": 2,
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
        "mask_time_prob": 0.0,  # numpy draws that mask, and simulated ranks share its generator.
    },
    "whisper": {"num_mel_bins": 8, "max_source_positions": 14},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}
"""These are the fields of the types that `SIZES` alone leaves inconsistent, by the config's `model_type`."""

_LAYERS = r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks|depth"
_LAYER_NUMBERS = r"full_attn_idxs|(moe|mlp_only|cross_attention|index)_layers|hybrid_layer_ids"
_NOISE = r".*(dropout|pdrop|layerdrop|jitter|drop_path).*"
_TOKENS = {"pad": 0, "bos": 1, "eos": 2}


def tiny_config(kind):
    default = hf.AutoConfig.for_model(kind)
    return type(default)(**_tiny_fields(default))


def _tiny_fields(config):
    fields = {x.name: vars(config).get(x.name) for x in dataclasses.fields(config) if x.name in vars(config)}
    counts = {name: n for name, n in fields.items() if re.fullmatch(_LAYERS, name) and type(n) is int}
    count = next(iter(counts.values()), getattr(config, "num_hidden_layers", None))
    per_layer = {name: x for name, x in fields.items() if type(x) in (list, tuple) and len(x) == count and count > 2}
    kept = _one_layer_of_each_kind(per_layer)
    tiny = dict.fromkeys(counts, len(kept))
    for name, value in fields.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            tiny[name] = type(value)(**_tiny_fields(value))
        elif re.fullmatch(_LAYER_NUMBERS, name) and type(value) is list:
            tiny[name] = [i for i, layer in enumerate(kept) if layer in value]
        elif name in per_layer:
            tiny[name] = [value[i] if size is None else size for i in kept]
        elif size is not None and type(value) is int and value > 0:
            tiny[name] = size
        elif re.fullmatch(_NOISE, name) and type(value) is float:
            tiny[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            tiny[name] = _TOKENS.get(name[:3], 3 + sum(x.endswith(("_token_id", "_token_index")) for x in tiny))
    if "kv_lora_rank" in tiny and "num_key_value_heads" in tiny:
        tiny |= {"num_key_value_heads": 4} | ({"head_dim": 4} if fields.get("head_dim") else {})
    return tiny | copy.deepcopy(BY_TYPE.get(config.model_type, {}))


def _one_layer_of_each_kind(per_layer):
    """Return the numbers of at least two layers, which have each kind of attention and MLP among them."""
    kinds = list(zip(*(x for x in per_layer.values() if isinstance(x[0], str)), strict=True))
    first = sorted({kinds.index(kind) for kind in kinds})
    return first if len(first) > 1 else [0, 1]
