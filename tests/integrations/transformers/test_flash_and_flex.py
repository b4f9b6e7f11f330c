"""Models that were loaded with flash or flex attention.

flash-attn needs a GPU. On one device, transformers' own code therefore calls a stand-in for its two kernels, written
here from their documentation.
"""

from math import prod

import pytest
import torch
import transformers as hf
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import flash_attention_mask

import meshwright as mw
from meshwright.integrations.transformers import on_mesh
from tests.parallel.families import assert_same_step, build, step

long = pytest.mark.long
HUB = "someone/flash-attn3"


def kernel(q, k, v, causal=False, softmax_scale=None, window_size=(-1, -1), softcap=0.0, s_aux=None, dropout_p=0.0):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[3] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    left, right = (10**6 if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., : k.shape[1]], v)


def varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size=(-1, -1), softcap=0.0, s_aux=None, **options):
    sides = (q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)
    documents = zip(*(x[None].split(edges.diff().tolist(), 1) for x, edges in sides), strict=True)
    return torch.cat(
        [kernel(*x, window_size=window_size, softcap=softcap, s_aux=s_aux, **options)[0] for x in documents]
    )


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    functions = kernel, varlen_kernel, None, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, HUB, flash_attention_forward)
    monkeypatch.setitem(hf.AttentionMaskInterface._global_mapping, HUB, flash_attention_mask)


def loaded(family, name, **changes):
    model = build(family, **changes)
    model.config._attn_implementation = name
    return model


def batch(kind):
    ids = torch.randint(3, 37, (1 if kind == "positions" else 3, 11), generator=torch.Generator().manual_seed(1))
    places, edges = torch.arange(11), torch.tensor([0, 4, 11, 13, 25, 33]).int()
    restarting = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 0, 1]])
    extras = {
        "plain": {},
        "padded": {"attention_mask": ((places >= torch.tensor([[0], [3], [0]])) & (places < 9)).long()},
        "holes": {"attention_mask": (places % torch.tensor([[3], [4], [12]]) != 2).long()},
        "positions": {"position_ids": restarting},
        "rows of positions": {"position_ids": restarting.expand(3, -1), "use_cache": False},
        "boundaries": {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 12, "max_length_k": 12},
    }
    return {"input_ids": ids, "labels": ids, **extras[kind]}


def on_a_mesh(model, sizes, inputs, **options):
    def program(model):
        mw.parallelize(model, mw.Mesh(sizes), **options)
        for _ in range(2 if "compile" in options else 1):
            model.zero_grad()
            with mw.strict():
                found = step(model, inputs)
        return found

    return mw.simulate(program, prod(sizes.values()), model)[-1]


KINDS = "plain", "padded", "holes", "positions", "rows of positions", "boundaries"
IN_CI = {("Gemma2", "holes"), ("GptOss", "padded"), ("Llama", "positions"), ("Llama", "boundaries")}
CASES = [
    pytest.param(family, kind, marks=[] if (family, kind) in IN_CI else long)
    for family in ("Llama", "Gemma2", "GptOss", "BERT")
    for kind in KINDS
]


@pytest.mark.parametrize(("family", "kind"), CASES)
@pytest.mark.parametrize("sizes", [{"cp": 2}, pytest.param({"fsdp": 2, "tp": 2}, marks=long)])
def test_flash(family, kind, sizes):
    model = loaded(family, HUB if family == "GptOss" else "flash_attention_2")
    assert_same_step(on_a_mesh(model, sizes, batch(kind)), step(model, batch(kind)))


@long
@pytest.mark.filterwarnings("error:.*eagerly")
@pytest.mark.parametrize("name", ["flash_attention_3", "flex_attention"])
@pytest.mark.parametrize("kind", ["plain", "positions"])
def test_compiled_and_recomputed(name, kind):
    inputs = batch(kind) | {"use_cache": False}
    found = on_a_mesh(loaded("Gemma2", name), {"cp": 2}, inputs, recompute=True, compile={"backend": "aot_eager"})
    assert_same_step(found, step(loaded("Gemma2", "eager"), inputs))


@long
@pytest.mark.parametrize("name", ["flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(name, cache):
    ids, mask = batch("plain")["input_ids"], (torch.arange(11) >= torch.tensor([[0], [3], [9]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def program(model):
        return mw.parallelize(model, mw.Mesh({"cp": 2, "tp": 2})).generate(ids, **options).logits

    expected = loaded("Gemma2", "eager" if "flex" in name else name).float().eval().generate(ids, **options).logits
    assert_same_step(mw.simulate(program, 4, loaded("Gemma2", name).float().eval())[0], expected)


@long
def test_a_model_that_calls_flash_attention_itself(monkeypatch):
    function = flash_utils._flash_attention_forward
    monkeypatch.setattr(hf.models.gpt_neo.modeling_gpt_neo, function.__name__, function, raising=False)
    sizes = {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["global"], 1]]}
    model = hf.GPTNeoForCausalLM(hf.GPTNeoConfig(vocab_size=37, **sizes)).double()
    model.config._attn_implementation = "flash_attention_2"
    model.transformer.h[0].attn = type(model.transformer.h[0].attn)(model.config).double()
    flash_utils.lazy_import_flash_attention("flash_attention_2")
    assert_same_step(on_a_mesh(model, {"cp": 2}, batch("padded")), step(model, batch("padded")))


@long
def test_a_vision_tower_that_passes_boundaries_only_to_flash_attention():
    sizes = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 8}
    config = hf.Qwen2_5_VLVisionConfig(patch_size=2, window_size=8, fullatt_block_indexes=[1], **sizes)
    tower = hf.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config)
    patches, grid = torch.randn(40, 24), torch.tensor([[1, 4, 6], [1, 4, 4]])
    expected = tower(patches, grid).last_hidden_state
    tower.config._attn_implementation = "flash_attention_2"
    found = mw.simulate(lambda x: mw.parallelize(x, mw.Mesh({"fsdp": 2}))(patches, grid)[0].full(), 2, tower)
    torch.testing.assert_close(found[0], expected)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("Gemma2", "rows of positions"),
        *(pytest.param(family, kind, marks=long) for family, kind in [("GptOss", "padded"), ("BERT", "holes")]),
    ],
)
def test_flex_has_eager_attentions_gradients(family, kind):
    """torch has no backward for flex attention on the CPU. The two differ only for a query that sees no key."""
    assert_same_step(
        on_a_mesh(loaded(family, "flex_attention"), {"cp": 2}, batch(kind)), step(loaded(family, "eager"), batch(kind))
    )


@long
@pytest.mark.parametrize("own_block_mask", [False, True])
def test_flex_gives_zero_for_a_query_without_keys(own_block_mask, monkeypatch):
    from torch.nn.attention.flex_attention import create_block_mask

    monkeypatch.setattr(torch, "compile", lambda f, compile=torch.compile, **k: compile(f, **{"backend": "eager"} | k))
    model, inputs = loaded("Gemma2", "flex_attention"), batch("padded")
    if own_block_mask:
        inputs["attention_mask"] = create_block_mask(lambda b, h, q, k: (k < q) | (k == 5), 3, None, 11, 11, "cpu")

    @torch.no_grad()
    def program(model, wraps):
        logits = (mw.parallelize(model, mw.Mesh({"cp": 2})) if wraps else model)(**inputs).logits
        return logits.full() if wraps else logits

    assert_same_step(mw.simulate(program, 2, model, True)[0], program(model, False))


def train_packed(name, data, folder, sizes=None):
    options = {"per_device_train_batch_size": 1 if sizes else 2, "save_strategy": "no", "num_train_epochs": 1}
    args = hf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, learning_rate=0.01, **options)
    kind = on_mesh(hf.Trainer, mw.Mesh(sizes)) if sizes else hf.Trainer
    model, collator = (
        loaded("Llama", name, use_cache=False),
        hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
    )
    return kind(model=model, args=args, train_dataset=data, data_collator=collator).train().training_loss


@long
@pytest.mark.parametrize("name", ["flash_attention_2", "flex_attention"])
def test_the_trainer_on_packed_batches(name, tmp_path, four_processes):
    data = [{"input_ids": torch.randint(3, 37, (n,)).tolist()} for n in (5, 3, 7, 4, 6, 2, 8, 3)]
    found = four_processes(train_packed, name, data, tmp_path, {"fsdp": 2, "cp": 2})[0]
    assert found == pytest.approx(train_packed("sdpa", data, tmp_path), rel=1e-5)


@long
def test_sinks_are_dropped_for_a_kernel_without_them_as_transformers_drops_them(monkeypatch):
    def without_sinks(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size=(-1, -1), **options):
        return varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size, **options)

    functions = kernel, without_sinks, None, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: functions)
    expected = step(loaded("GptOss", HUB), batch("padded"))
    assert_same_step(on_a_mesh(loaded("GptOss", HUB), {"cp": 2}, batch("padded")), expected)
