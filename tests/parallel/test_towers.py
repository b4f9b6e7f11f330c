"""Models with several inputs: each tower's input is split, and any mix of images gives one device's result."""

import copy
from functools import cache
from math import prod

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from benchmarks.model_sweep.batches import build
from benchmarks.model_sweep.measure import measure, on_one_device
from meshwright.tensor.debug import fallbacks
from tests.integrations.trainer import runs
from tests.parallel.training import gradients, whole

built = cache(build)
long = pytest.mark.long


def on_request(values, *usual):
    """Leave all but the usual values to `make test-long`."""
    return [x if x in usual else pytest.param(*x if type(x) is tuple else [x], marks=long) for x in values]


def step(model, batch):
    out = model(**batch)
    logits = next(x for x in out.values() if torch.is_tensor(x) and x.ndim)
    (loss := logits.sin().mean() if out.get("loss") is None else out.loss).backward()
    return {"loss": whole(loss), "logits": whole(logits), **gradients(model)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


def parallel_step(model, sizes, batch, options):
    with fallbacks() as operators:
        found = step(mw.parallelize(model, mw.Mesh(sizes), **options), batch)
    assert [x for x in operators if "ctc_loss" not in x and "weight_norm" not in x] == []  # wav2vec2 has those two.
    return found


def compare(model, sizes, batch, **options):
    found = mw.simulate(parallel_step, prod(sizes.values()), model, sizes, batch, options)
    assert_same([found[0], found[-1]], [step(copy.deepcopy(model), batch)] * 2)


KINDS = "llava gemma3 qwen2_5_vl qwen3_vl bart t5 siglip clip vit whisper wav2vec2 dit flux".split()  # noqa: SIM905
PAIRS = [(kind, axis) for kind in KINDS for axis in ("fsdp", "cp")]


@pytest.mark.parametrize(("kind", "axis"), on_request(PAIRS, ("gemma3", "fsdp"), ("bart", "cp")))
def test_a_rank_does_its_share_of_every_tower(kind, axis):
    outcome = measure(*on_one_device(kind), axis)
    assert (outcome.fault, outcome.causes) == (None, [])
    assert outcome.share <= 0.62


@long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("sizes", "options"), [({"fsdp": 3}, {}), ({"cp": 3}, {}), ({"fsdp": 2, "cp": 2, "tp": 2}, {"recompute": True})]
)
def test_uneven_and_empty_shards(kind, sizes, options):
    model, batch, _ = on_one_device(kind)
    compare(model, sizes, batch, **options)


def with_patches(config, rows):
    """Make a batch from the grids of each row's images and videos. A grid of several frames is a video."""
    generator, vision = torch.Generator().manual_seed(len(rows)), config.vision_config
    ids = torch.randint(32, 100, (len(rows), 17), generator=generator)
    batch, marks = {"input_ids": ids, "labels": ids}, torch.zeros_like(ids)
    for row, grids in enumerate(rows):
        start = 1
        for frames, height, width in grids:
            # Qwen3-VL has a timestamp before each frame.
            for count in [height * width // 4] * frames if "3" in config.model_type else [frames * height * width // 4]:
                marks[row, start : start + count] = 1 + (frames > 1)
                start += count + 1
    ids[marks == 1], ids[marks == 2] = config.image_token_id, config.video_token_id
    for is_video, names in enumerate([("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]):
        if grids := [grid for grids in rows for grid in grids if (grid[0] > 1) == is_video]:
            shape = sum(map(prod, grids)), 3 * vision.temporal_patch_size * vision.patch_size**2
            batch |= dict(zip(names, [torch.randn(shape, generator=generator), torch.tensor(grids)], strict=True))
    return batch | {"mm_token_type_ids": marks}


MIXES = {
    "images and videos": [[(1, 4, 6), (2, 2, 4)], [], [(3, 2, 2), (1, 2, 2), (1, 4, 4)]],
    "one image": [[], [(1, 4, 6)]],
    "one video": [[(3, 4, 4)]],
    "text": [[], []],
}
MIXED = [(kind, mix) for kind in ("qwen3_vl", "qwen2_5_vl") for mix in MIXES]


@pytest.mark.parametrize(("kind", "mix"), on_request(MIXED, ("qwen3_vl", "images and videos")))
def test_any_mix_of_images_and_videos(kind, mix):
    model, _ = built(kind)
    compare(model, {"fsdp": 2, "cp": 2}, with_patches(model.config, MIXES[mix]))


@long
@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_5_vl"])
def test_flash_attention_takes_all_images_in_one_call(kind):
    model, _ = build(kind)
    expected = step(copy.deepcopy(model), batch := with_patches(model.config, MIXES["images and videos"]))
    model.config.vision_config._attn_implementation = "flash_attention_2"
    assert_same(mw.simulate(parallel_step, 4, model, {"fsdp": 2, "cp": 2}, batch, {})[0], expected)


@long
@pytest.mark.parametrize("kind", ["llava", "gemma3"])
@pytest.mark.parametrize("places", [[(1, 2)], [(0, 0), (0, 6), (0, 11), (2, 3)], []])
def test_rows_with_no_image_or_several(kind, places):
    model, given = built(kind)
    ids = torch.randint(32, 100, (3, 16))
    for row, start in places:
        ids[row, start : start + 4] = model.config.image_token_id
    images = {"pixel_values": torch.randn(len(places), *given["pixel_values"].shape[1:])} if places else {}
    compare(model, {"fsdp": 2, "cp": 2}, {"input_ids": ids, "labels": ids, **images})


def joined_step(model, sizes, shares):
    mw.parallelize(model, mesh := mw.Mesh(sizes))
    return step(model, mw.join_shares(shares[mw.batch_share(mesh)[0]], mesh))


@pytest.mark.slow
@pytest.mark.parametrize("kind", on_request(["qwen2_5_vl", "qwen3_vl"], "qwen2_5_vl"))
def test_processes_join_shares_of_which_one_has_no_image(four_processes, kind):
    model, _ = built(kind)
    batch = with_patches(model.config, [[(1, 4, 6), (1, 2, 2)], [(1, 4, 4)], []])
    batch["attention_mask"] = (torch.arange(17) < torch.tensor([[17], [12], [15]])).long()
    cuts = {name: 2 if x.shape == (3, 17) else len(x) for name, x in batch.items()}
    shares = [{name: x.tensor_split([cuts[name]])[i] for name, x in batch.items()} for i in range(2)]
    found = four_processes(joined_step, model, {"fsdp": 2, "cp": 2}, shares)
    assert_same(found[0], step(copy.deepcopy(model), batch))


def trains_on_images(run):
    model, _ = build("qwen3_vl")
    rows = [[(1, 4, 6)], [], [(1, 2, 2), (1, 4, 4)], [(1, 2, 4)], [], [], [], [], [(2, 2, 4)], [(1, 4, 4)], [], []]
    examples = [with_patches(model.config, [grids]) for grids in rows]

    def collate(chosen):
        return {name: torch.cat([x[name] for x in chosen if name in x]) for name in sorted(set().union(*chosen))}

    args = run.args(remove_unused_columns=False, train_sampling_strategy="sequential", learning_rate=0.05)
    return runs.trained(run.trainer(transformers.Trainer)(model, args, data_collator=collate, train_dataset=examples))


@long
def test_a_trainer_whose_batches_have_images_or_videos_or_neither(four_processes, tmp_path):
    runs.compare(four_processes, tmp_path, {"fsdp": 2, "cp": 2}, trains_on_images, tolerance=1e-3)


@long
@pytest.mark.parametrize("kind", ["qwen3_vl", "siglip"])
def test_a_model_built_on_meta(kind, tmp_path):
    model, batch = build(kind)
    model.save_pretrained(tmp_path)

    def program():
        with torch.device("meta"):
            empty = type(model)(copy.deepcopy(model.config))
        mw.load(tmp_path, mw.parallelize(empty, mw.Mesh({"fsdp": 2, "cp": 2})))
        return step(empty, batch)

    assert_same(mw.simulate(program, 4)[0], step(model, batch))


def test_images_are_dealt_out_whole_and_their_tower_sends_nothing():
    model, _ = built("qwen2_5_vl")
    grids = torch.tensor([[1, 4, 6], [2, 2, 4], [1, 2, 4], [1, 4, 6]])
    patches = torch.randn(72, 96)

    def program(model):
        mw.parallelize(model, mw.Mesh({"cp": 3}))
        with torch.no_grad(), mw.trace() as trace:
            out = model.model.visual(patches, grid_thw=grids).pooler_output
        sent = [x.operator for x in trace.events if x.bytes_received and not x.operator.startswith("gathering")]
        return len(out.to_local()), sent

    assert mw.simulate(program, 3, model) == [(6, [])] * 3


@long
@pytest.mark.parametrize("kind", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "bart", "t5", "whisper"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate(kind, beams):
    model, batch = build(kind)
    del batch["labels"]

    def generated(model):
        return whole(model.eval().generate(**batch, max_new_tokens=3, do_sample=False, num_beams=beams))

    found = mw.simulate(lambda m: generated(mw.parallelize(m, mw.Mesh({"fsdp": 2, "cp": 2}))), 4, model)
    torch.testing.assert_close(found, [generated(model)] * 4)


@long
@pytest.mark.parametrize("kind", ["qwen3_vl", "bart", "flux"])
def test_compiled_blocks(kind):
    model, batch = built(kind)
    compare(model, {"fsdp": 2, "cp": 2}, batch, compile={"backend": "eager"})


@long
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_lora_on_all_towers(kind):
    import peft

    model, batch = build(kind)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    compare(model, {"fsdp": 2, "cp": 2}, batch, recompute=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.layouts = nn.Linear(4, 4), []

    def forward(self, x, condition):
        self.layouts.append((str(x.layout), str(condition.layout)))
        return x.mul_(2) + self.linear(x.sin() + condition[:, None])


class Latents(nn.Module):
    """Its hidden states come from a parameter, or from a plain tensor, and not from its main input."""

    def __init__(self):
        super().__init__()
        self.latents, self.embed = nn.Parameter(torch.randn(5, 4)), nn.Linear(1, 4)
        self.blocks = nn.ModuleList([Block()])

    def forward(self, x, times, start=None):
        hidden = self.latents.repeat(len(x), 1, 1) if start is None else start * 1
        return self.blocks[0](hidden, self.embed(times[:, None])) + hidden * x


@pytest.mark.parametrize("from_plain", [False, True])
def test_a_block_splits_what_reaches_it_whole_and_its_writes_reach_the_caller(from_plain):
    model, x, times, start = Latents(), torch.randn(3, 5, 4), torch.rand(3), torch.randn(3, 5, 4)

    def run(model):
        given = start.clone().requires_grad_()
        out = model(x, times, given if from_plain else None)
        out.square().sum().backward()
        return whole(out), given.grad, gradients(model)

    def program(model):
        return run(mw.parallelize(model, mw.Mesh({"fsdp": 2, "cp": 2}))), model.blocks[0].layouts

    found, layouts = mw.simulate(program, 4, model)[0]
    assert layouts == [("fsdp, zigzag(cp)", "fsdp")]
    torch.testing.assert_close(found, run(model))


class TimeFirst(nn.Module):
    """It is an encoder-decoder of (seq, batch, width) that checkpoints its decoder itself."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.model = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0)

    def forward(self, source, target):
        memory = self.model.encoder(self.embed(source).transpose(0, 1))
        return checkpoint(self.model.decoder, self.embed(target.t()), memory, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("axis", ["fsdp", "cp"])
def test_a_decoder_whose_sequence_comes_first(axis):
    model, ids = TimeFirst(), torch.randint(9, (2, 3, 5))

    def run(model):
        (out := model(*ids)).sin().sum().backward()
        return getattr(out.layout, "split_axes", (axis,)) == (axis,), whole(out), gradients(model)

    assert_same(mw.simulate(lambda m: run(mw.parallelize(m, mw.Mesh({axis: 2}))), 2, model)[0], run(model))


@pytest.mark.parametrize(
    ("stem", "shape", "local"),
    [
        (lambda: nn.Conv1d(6, 2, 3, 2), (2, 6, 10), (2, 6, 6)),
        (lambda: nn.Conv2d(3, 2, 4, 4), (2, 3, 12, 8), (2, 3, 8, 8)),
        (lambda: nn.Conv3d(5, 2, 2, 2), (2, 5, 2, 4, 4), (2, 5, 2, 2, 4)),
        (lambda: nn.Sequential(nn.ZeroPad3d((0, 0, 0, 0, 0, 2)), nn.Conv2d(8, 2, 1)), (2, 6, 4, 4), (2, 6, 2, 4)),
        (lambda: nn.Linear(8, 2), (2, 3, 8, 8), (2, 3, 4, 8)),
        (lambda: nn.Linear(8, 2), (2, 4, 8), (2, 2, 8)),
    ],
)
def test_cp_splits_the_dim_that_becomes_tokens(stem, shape, local):
    model, x = stem(), torch.randn(shape)

    def program(model):
        seen, forward = [], model.forward
        model.forward = lambda x: seen.append(tuple(x.to_local().shape)) or forward(x)
        return mw.parallelize(model, mw.Mesh({"cp": 2}))(x).full(), seen

    torch.testing.assert_close(mw.simulate(program, 2, model)[0], (model(x), [local]))
