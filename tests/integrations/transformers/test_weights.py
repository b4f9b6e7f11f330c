"""transformers' own save_pretrained and from_pretrained are the oracle."""

import json
import shutil
from math import prod

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import meshwright as mw
from meshwright import cli
from meshwright.checkpoint import storage
from tests.checkpoint.runs import Net, Peak, assert_identical, error_of, snapshot, start
from tests.parallel.families import GROUPED, build
from tests.parallel.training import SMOLLM


def on_meta(kind, config, sizes, **options):
    with torch.device("meta"):
        model = kind(config).float()
    return mw.parallelize(model, mw.Mesh(sizes), **options)


def stored(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def round_trip(source, target, kind, config, sizes, options, export_options):
    model = on_meta(kind, config, sizes, **options)
    mw.load(source, model)
    mw.export(target, model, **export_options)
    return snapshot(model)


def made(family):
    if family == "Mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**GROUPED, num_local_experts=11))
    if family == "NomicBert":  # Its query, key and value are stored as one tensor.
        return hf.NomicBertModel(
            hf.NomicBertConfig(
                vocab_size=37, hidden_size=12, intermediate_size=14, num_hidden_layers=1, num_attention_heads=3
            )
        )
    return build(family)


@pytest.mark.parametrize(
    ("family", "dtype", "file_size", "sizes", "options"),
    [
        ("Llama", torch.bfloat16, 10**9, {"fsdp": 2, "tp": 2}, {}),
        ("GPT-2", torch.float16, 2000, {"tp": 3}, {}),
        (
            "Qwen3-MoE",
            torch.float64,
            2000,
            {"fsdp": 2, "tp": 2},
            {"expert_mesh": mw.Mesh({"ep": 2, "fsdp": 2}, [3, 1, 2, 0])},
        ),
        ("Mixtral", torch.bfloat16, 10**9, {"ep": 2}, {}),
        ("ViT", torch.float32, 2000, {"fsdp": 2}, {}),
        ("NomicBert", torch.float32, 500, {"fsdp": 2}, {}),
    ],
)
def test_weights_come_in_and_go_out_as_transformers_stores_them(family, dtype, file_size, sizes, options, tmp_path):
    model, source, target = made(family).to(dtype), tmp_path / "in", tmp_path / "out"
    model.save_pretrained(source, max_shard_size=file_size)
    kind, export_options = type(model), {"dtype": dtype, "max_file_size": file_size}
    config = kind.config_class.from_pretrained(source)
    found = mw.simulate(round_trip, prod(sizes.values()), source, target, kind, config, sizes, options, export_options)
    expected = kind.from_pretrained(source, dtype=torch.float32)
    assert_identical(found[-1], expected.state_dict())
    assert_identical(stored(target), {key: x.float().to(dtype) for key, x in stored(source).items()})
    assert (stored(source).keys() <= expected.state_dict().keys()) == (family in ("Llama", "GPT-2"))
    assert (target / "model.safetensors.index.json").exists() == (file_size < 10**9)
    assert json.loads((target / "config.json").read_text()) == json.loads((source / "config.json").read_text())
    again, report = kind.from_pretrained(target, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert_identical(again.state_dict(), expected.state_dict())
    assert len(list(again.parameters())) == len(list(expected.parameters()))
    if family not in ("ViT", "NomicBert"):
        for opened in (again, expected) if family in ("Qwen3-MoE", "Mixtral") else ():
            opened.set_experts_implementation("eager")
        assert_identical(again(torch.arange(9)[None]).logits, expected(torch.arange(9)[None]).logits)


def test_real_processes_load_and_export_experts(four_processes, tmp_path):
    model = build("Qwen3-MoE").float()
    model.save_pretrained(tmp_path / "in")
    arguments = type(model), model.config, {"ep": 2, "tp": 2}, {}, {}
    assert_identical(four_processes(round_trip, tmp_path / "in", tmp_path / "out", *arguments)[3], model.state_dict())
    assert_identical(stored(tmp_path / "out"), stored(tmp_path / "in"))


def test_experts_in_mixed_precision_resume_bit_for_bit_and_load_into_one_process(tmp_path):
    def run(kind, config):
        outcomes, ids = [], torch.arange(3, 15).view(2, 6)
        for resumes in (False, True):
            options = {"compute_dtype": torch.bfloat16, "expert_mesh": mw.Mesh({"ep": 2}, [1, 0])}
            model = on_meta(kind, config, {"tp": 2}, **options).train()
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

            def step(model=model, optimizer=optimizer):
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                return snapshot(model, optimizer)

            if resumes:
                mw.load(tmp_path, model, optimizer)
            else:
                saved = step()
                mw.save(tmp_path, model, optimizer)
            outcomes.append(step())
        assert_identical(*outcomes)
        return saved

    plain = build("Qwen3-MoE", attention_dropout=0.2, num_hidden_layers=1).float()
    saved = mw.simulate(run, 2, type(plain), plain.config)[0]
    mw.load(tmp_path, plain, optimizer := torch.optim.AdamW(plain.parameters()))
    assert_identical(snapshot(plain, optimizer), saved)


def smollm_round_trip(target):
    config = hf.AutoConfig.from_pretrained(SMOLLM)
    model = on_meta(hf.LlamaForCausalLM, config, {"fsdp": 2, "tp": 2})
    mw.load(SMOLLM, model)
    mw.export(target, model, max_file_size=200 * 10**6)
    with torch.no_grad():
        return model(input_ids=torch.arange(100, 116)[None]).logits.full()


@pytest.mark.slow
def test_smollm_from_the_hub_and_back(four_processes, tmp_path):
    found = four_processes(smollm_round_trip, tmp_path)[0]
    models = (hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (SMOLLM, tmp_path))
    expected, exported = (model(torch.arange(100, 116)[None]).logits.detach() for model in models)
    assert_identical(exported, expected)
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_a_hub_name_with_an_index(tmp_path, monkeypatch):
    model, cache = build("Llama"), tmp_path / "0123abcd"
    model.save_pretrained(tmp_path / "hub", max_shard_size=4000)
    cache.mkdir()

    def download(name, file, revision=cache.name):
        if (name, revision) != ("some/model", cache.name) or not (tmp_path / "hub" / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return shutil.copy(tmp_path / "hub" / file, cache)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    mw.load("some/model", again := type(model)(model.config).double())
    assert_identical(again.state_dict(), model.state_dict())
    assert "some/other does not exist here, and the hub" in error_of(mw.load, "some/other", again)


def test_old_files_without_the_prefix_and_with_masks_load_as_in_transformers(tmp_path):
    model = build("GPT-2")
    tensors = dict(model.transformer.state_dict()) | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file(tensors, tmp_path / "weights.safetensors")
    mw.load(tmp_path / "weights.safetensors", again := type(model)(model.config).double())
    assert_identical(again.state_dict(), model.state_dict())


def test_memory_stays_bounded_and_a_rank_reads_only_its_experts(tmp_path, monkeypatch):
    model = build("Qwen3-MoE", num_experts=4, moe_intermediate_size=400, num_hidden_layers=6).float()
    model.save_pretrained(tmp_path / "in")
    largest, read, get = max(x.nbytes for x in model.parameters()), [set(), set()], storage.StorageReader._tensor
    monkeypatch.setattr(
        storage.StorageReader, "_tensor", lambda self, chunk: read[mw.rank()].add(chunk.key) or get(self, chunk)
    )

    def run(kind, config):
        sharded = on_meta(kind, config, {"ep": 2})
        with Peak() as loading:
            mw.load(tmp_path / "in", sharded)
        with Peak() as exporting:
            mw.export(tmp_path / "out", sharded, max_file_size=largest)
        return loading.peak, exporting.peak

    (loading, exporting), others = mw.simulate(run, 2, type(model), model.config)
    assert max(loading, *others) < largest <= exporting <= 3 * largest
    assert [{key.split(".")[5] for key in keys if ".experts." in key} for keys in read] == [{"0", "1"}, {"2", "3"}]


def test_faults_in_a_folder_are_named_before_the_model_changes(tmp_path):
    model, index = build("Qwen3-MoE"), tmp_path / "model.safetensors.index.json"
    model.save_pretrained(tmp_path, max_shard_size=6000)
    weight_map, key = json.loads(index.read_text())["weight_map"], "model.layers.1.mlp.experts.2.up_proj.weight"

    def run(kind, config):
        sharded = on_meta(kind, config, {"ep": 2})
        before = snapshot(sharded)
        message = error_of(mw.load, tmp_path, sharded)
        assert_identical(snapshot(sharded), before)
        return message

    def check(message, weights):
        index.write_text(json.dumps({"weight_map": weights}))
        for found in mw.simulate(run, 2, type(model), model.config):
            assert message in found

    check('"model.layers.1.mlp.experts.gate_up_proj" cannot be made', {k: x for k, x in weight_map.items() if k != key})
    check("'../x', which is not a file in its own folder", weight_map | {key: "../x"})
    check('lacks "more", which model.safetensors.index.json places there', weight_map | {"more": weight_map[key]})
    (tmp_path / weight_map[key]).write_bytes((tmp_path / weight_map[key]).read_bytes()[:-4])
    check(f"{weight_map[key]} is cut short", weight_map)
    assert "no checkpoint to take an optimizer" in error_of(mw.load, tmp_path, *start({}))


def test_an_export_replaces_old_weights_and_keeps_other_files(tmp_path, capsys):
    (tmp_path / "tokenizer.json").write_text("{}")
    for seed, size in enumerate([10**9, 100, 500, 10**9]):
        saved = mw.simulate(
            lambda seed, size: (
                mw.export(tmp_path, model := start({"fsdp": 2}, seed=seed)[0], max_file_size=size) or snapshot(model)
            ),
            2,
            seed,
            size,
        )[0]
        assert_identical(stored(tmp_path), saved)
        mw.load(tmp_path, again := Net().double())
        assert_identical(again.state_dict(), saved)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.safetensors", "tokenizer.json"]
    assert cli.main(["inspect", str(tmp_path)]) == 0
    assert "blocks.3.weight" in capsys.readouterr().out


def test_an_export_does_not_mention_or_change_the_attention_in_use(tmp_path):
    def run(model):
        model.set_attn_implementation("eager")
        model.config.output_attentions = True
        mw.export(tmp_path, mw.parallelize(model, mw.Mesh({"cp": 2})))
        return model.config._attn_implementation

    assert mw.simulate(run, 2, build("Llama")) == ["eager"] * 2
    assert "meshwright" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("wrapper", [mw.parallelize, mw.fully_shard])
def test_save_pretrained_points_to_export_or_takes_gathered_weights(wrapper, tmp_path):
    def run(model):
        model = wrapper(model, mw.Mesh({"fsdp": 2}))
        for part in (model, model.model):
            with pytest.raises(mw.UnsupportedError, match=r"mw\.export"):
                part.save_pretrained(tmp_path)
        assert not list(tmp_path.iterdir())
        state = snapshot(model)
        if mw.rank() == 0:
            model.save_pretrained(tmp_path, state_dict=state)

    mw.simulate(run, 2, model := build("Qwen3"))
    assert_identical(stored(tmp_path), model.state_dict())
