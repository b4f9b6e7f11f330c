"""Attention on a device gives dense attention's values, and a steady step does not make the host wait."""

import copy
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import meshwright as mw
from meshwright.attention import flash_attn_varlen_func, pad_input, register_backend, unpad_input
from meshwright.attention.backends import registry
from meshwright.attention.backends.portable import Portable
from meshwright.attention.testing import attention_ref
from tests.accelerator.device import DEVICE, watch
from tests.attention.problems import sized, split_as
from tests.attention.strategies import problems
from tests.layouts import on
from tests.parallel.families import assert_same_step, batch_for, build, step
from tests.parallel.training import gradients

INDEX = torch.arange(12)
KEPT = torch.stack([(INDEX > 2) & (INDEX != 7), INDEX < 9])
EDGES = torch.tensor([[0, 5, 5, 11], [0, 1, 8, 12]], dtype=torch.int32)
BOTH = {"query_padding_mask": KEPT, "key_padding_mask": KEPT}
BIAS = torch.randn(12, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
HEADS = torch.linspace(0.1, 1, 6, dtype=torch.float64)


def uploaded(arguments):
    """Copies on the device. A tensor that is passed twice stays one tensor."""
    copies = {id(x): x.to(DEVICE) for x in arguments.values() if torch.is_tensor(x)}
    return {name: copies.get(id(x), x) for name, x in arguments.items()}


def solved(problem, sizes, split, host=(), layers=1, **more):
    """The results and gradients, and the library's waits. Masks are new to the library, as at every step."""

    def program():
        own = copy.copy(problem)
        own.arguments = uploaded(problem.arguments) | {name: problem.arguments[name] for name in host}
        own.seeds = [x.to(DEVICE) for x in problem.seeds]
        place = {"place": split_as(on(sizes, split))} if sizes else {}
        with watch() as log:
            found = [own.solve(**place, **more) for _ in range(layers)][-1]
        return {name: x.cpu() for name, x in found.items()}, [wait for wait in log.waits if wait.in_library]

    return mw.simulate(program, prod(sizes.values()))[-1]


PLACES = {
    "one device": ({}, ""),
    "ring": ({"cp": 3}, "_, zigzag(cp)"),
    "split batch": ({"dp": 2, "tp": 2}, "dp, _, tp"),
}
NEVER_READ = {
    "window": {"window_size": (3, 0), "sink_token_length": 1, "cu_seqlens": [0, 4, 12]},
    "padding": {"causal": True, "with_lse": True, "learnable_sink": HEADS, **BOTH},
    "keys, top-left": {"causal": True, "alignment": "top-left", "key_padding_mask": KEPT.long(), "alibi_slopes": HEADS},
    "no positions": {"query_padding_mask": KEPT, "key_padding_mask": ~KEPT, "with_lse": True},
    "huge bias": {"attn_mask": BIAS.masked_fill(INDEX > 2, torch.finfo(torch.float64).min), "key_padding_mask": KEPT},
    "dropout": {"causal": True, "dropout_p": 0.3, "softcap": 2.0, **BOTH},
}
DOCUMENTS = {
    "self-attention": {"causal": True, "cu_seqlens": EDGES, "alibi_slopes": HEADS, "with_lse": True},
    "with padding": {"window_size": (2, 1), "cu_seqlens": EDGES[0], "attn_mask": BIAS, **BOTH},
    "offset window": {"window_size": (-2, 4), "cu_seqlens": EDGES},
    "empty window": {"window_size": (1, -4), "cu_seqlens": EDGES},
    "bottom-right": {"window_size": (3, 0), "cu_seqlens_q": EDGES, "cu_seqlens_k": EDGES[1]},
    "top-left": {"causal": True, "alignment": "top-left", "cu_seqlens_q": EDGES[1], "cu_seqlens_k": EDGES},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [*NEVER_READ, *DOCUMENTS])
def test_masks_on_the_device_are_not_read_but_for_documents_in_a_ring(name, place, on_device):
    problem = sized(12, **(NEVER_READ | DOCUMENTS)[name])
    found, waits = on_device(solved, problem, *PLACES[place], layers=2)
    assert_close(found, problem.expected())
    reads = sum(option.startswith("cu_seqlens") for option in DOCUMENTS.get(name, ())) if place == "ring" else 0
    assert [wait.kind for wait in waits] == ["copy to host"] * reads, waits


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "all-gather"])
def test_masks_on_the_cpu_are_copied_without_a_wait(strategy, on_device):
    masks = {"cu_seqlens": EDGES, "key_leftpad": torch.tensor([1, 0]), **BOTH}
    problem = sized(12, causal=True, alibi_slopes=HEADS, **masks)
    found, waits = on_device(solved, problem, {"cp": 2}, "_, zigzag(cp)", host=[*masks], strategy=strategy)
    assert_close(found, problem.expected())
    assert not waits


def test_masks_that_move_positions_are_read_once_for_all_layers(on_device):
    options = {"key_padding_mask": KEPT, "key_leftpad": torch.tensor([1, 0]), "softmax_scale": torch.tensor(0.25)}
    problem = sized(5, 12, causal=True, **options)
    found, waits = on_device(solved, problem, {}, "", layers=3)
    assert_close(found, problem.expected())
    assert [wait.kind for wait in waits] == ["copy to host"] * 3


@settings(max_examples=settings.default.max_examples // 2)
@given(problem=problems(12), place=st.sampled_from([*PLACES.values()]))
def test_any_problem(problem, place, on_device):
    assert_close(on_device(solved, problem, *place)[0], problem.expected())


def test_padding_that_is_not_read_may_hold_nan(on_device):
    clean, dirty = (sized(12, causal=True, cu_seqlens=EDGES, **BOTH) for _ in range(2))
    for name in "qkv":
        dirty.arguments[name][~KEPT | (EDGES[:, -1:] <= INDEX)] = torch.nan
    assert_close(on_device(solved, dirty, {}, "")[0], clean.expected())


def refilled(write):
    arguments = uploaded(sized(12, causal=True, key_leftpad=torch.tensor([1, 0])).arguments)
    mw.ring_attention(**arguments)
    write(arguments["key_leftpad"])
    return mw.ring_attention(**arguments).cpu()


def test_a_tensor_that_was_read_may_be_refilled_but_not_behind_torchs_back(on_device):
    expected = sized(12, causal=True, key_leftpad=torch.tensor([3, 3])).expected()["out"]
    assert_close(on_device(refilled, lambda x: x.fill_(3)), expected)
    with pytest.raises(RuntimeError, match="key_leftpad has changed"):
        on_device(refilled, lambda x: x.data.fill_(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_padding_mask": KEPT * 2}, RuntimeError, "only True or 1"),
        ({"key_padding_mask": KEPT[:, 1:]}, mw.LayoutError, r"here \(2, 12\), not \(2, 11\)"),
        ({"key_padding_mask": KEPT.float()}, mw.LayoutError, "integers or bools"),
        ({"cu_seqlens": EDGES[None]}, mw.LayoutError, "documents \\+ 1"),
        ({"cu_seqlens_q": EDGES, "cu_seqlens_k": EDGES[:, :2]}, mw.LayoutError, "3 documents, but the keys 1"),
        *(({"cu_seqlens": torch.tensor(x)}, RuntimeError, "must start at 0") for x in ([1, 12], [0, 5, 4], [0, 13])),
    ],
)
def test_a_bad_mask_on_the_device_is_still_named(options, error, message, on_device):
    with pytest.raises(error, match=message):
        on_device(solved, sized(12, **options), {}, "")


def with_a_registered_back_end(problem):
    class Own(Portable):
        def forward(self, block, out, lse):
            assert block.mask.holes is not None and block.scores.kept_keys is None
            super().forward(block, out, lse)

    register_backend("own", Own())
    try:
        return solved(problem, {}, "")[0]
    finally:
        del registry._backends["own"]


def test_a_registered_back_end_gets_its_masks_on_the_host(on_device):
    problem = sized(12, **BOTH)
    assert_close(on_device(with_a_registered_back_end, problem), problem.expected())


def packed(x, kept, slopes, longest=None):
    x, slopes = x.to(DEVICE).requires_grad_(), slopes.to(DEVICE)
    with watch() as log:
        tokens, indices, edges, most, _ = unpad_input(x, kept)
        most = longest or most
        out = flash_attn_varlen_func(tokens, tokens, tokens, edges, edges, most, most, causal=True, alibi_slopes=slopes)
        (out := pad_input(out, indices, *kept.shape)).square().sum().backward()
    return out.detach().cpu(), x.grad.cpu(), log.waits


def test_flash_attns_packed_sequences(on_device):
    x, kept = torch.randn(3, 40, 6, 4, dtype=torch.float64), torch.arange(40) < torch.tensor([[9], [0], [16]])
    slopes = torch.rand(3, 6, dtype=torch.float64)
    *found, waits = on_device(packed, x, kept, slopes)
    out = attention_ref(x.requires_grad_(), x, x, kept, kept, causal=True, alibi_slopes=slopes)[0]
    assert_close(found, [out, *torch.autograd.grad(out.square().sum(), x)])
    assert not waits
    with pytest.raises(RuntimeError, match="max_seqlen_q is 15"):
        on_device(packed, x.detach(), kept, slopes, 15)


def test_a_packed_sequence_longer_than_a_tile_sees_all_its_keys(on_device):
    """The host knows only max_seqlen, and from that alone it chooses the tiles to skip."""
    x, kept = torch.randn(2, 1000, 1, 4, dtype=torch.float64), torch.arange(1000) < torch.tensor([[40], [1000]])
    expected = attention_ref(x, x, x, kept, kept, causal=True)[0]
    assert_close(on_device(packed, x, kept, torch.zeros(2, 1, dtype=torch.float64))[0], expected)


def steady_step(model, sizes, batches):
    """The last step's results, and its waits in the library."""

    def program():
        own = mw.parallelize(copy.deepcopy(model).to(DEVICE), mw.Mesh(sizes))
        for batch in map(uploaded, batches):
            own.zero_grad()
            with watch() as log:
                (out := own(**batch)).loss.backward()
        found = {"loss": torch.tensor(out.loss.item()), "logits": out.logits.full().detach(), **gradients(own)}
        return {name: x.cpu() for name, x in found.items()}, [wait for wait in log.waits if wait.in_library]

    return mw.simulate(program, prod(sizes.values()))[-1]


@pytest.mark.parametrize("axis", ["cp", "tp"])
@pytest.mark.parametrize(
    ("family", "attention", "inputs"),
    [
        ("Llama", "sdpa", "plain"),
        ("Llama", "sdpa", "padded"),
        ("Llama", "sdpa", "packed"),
        ("Llama", "eager", "padded"),
        ("Llama4", "sdpa", "padded"),
    ],
)
def test_a_model_of_transformers(family, attention, inputs, axis, on_device):
    model, index = (
        build(family, attn_implementation=attention, use_cache=False, tie_word_embeddings=False),
        torch.arange(11),
    )
    extras = {
        "plain": lambda n: {},
        "padded": lambda n: {"attention_mask": torch.stack([index >= n, index < 11 - n, index >= 0]).long()},
        "packed": lambda n: {"position_ids": torch.stack([index % n, index % 7, index])},
    }
    # Eager attention's softmax is in float32, where float64's lowest number is -inf.
    model = model.float() if attention == "eager" else model
    batches = [batch_for(family) | extras[inputs](n) for n in (2, 3, 4)]
    found, waits = on_device(steady_step, model, {axis: 2}, batches)
    assert_same_step(found, step(model, batches[-1]))
    # Under cp, documents are read once per step.
    assert len(waits) == (axis == "cp" and (inputs == "packed" or family == "Llama4")), waits


def generated(model, sizes, batch, options):
    def program():
        own = mw.parallelize(copy.deepcopy(model).to(DEVICE), mw.Mesh(sizes))
        return own.generate(**uploaded(batch), **options).cpu()

    return mw.simulate(program, prod(sizes.values()))[-1]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_a_padded_prompt(cache, on_device):
    model, options = build("Llama", tie_word_embeddings=False), {"max_new_tokens": 3, "cache_implementation": cache}
    batch = {"input_ids": batch_for("Llama", 2, 12)["input_ids"], "attention_mask": KEPT.sort().values.long()}
    assert_close(on_device(generated, model, {"tp": 2}, batch, options), model.generate(**batch, **options))


def second_step_with(name, batch):
    def program():
        model = build("Llama")
        model.config._attn_implementation = name
        mw.parallelize(model.to(DEVICE), mw.Mesh({"cp": 2}))
        for _ in range(2):
            inputs = uploaded(batch)
            with watch() as log:
                (loss := model(**inputs).loss).backward()
        return loss.item(), [wait for wait in log.waits if wait.in_library]

    return mw.simulate(program, 2)[0]


@pytest.mark.long
@pytest.mark.parametrize("name", ["flash_attention_2", "flex_attention"])
def test_a_model_that_was_loaded_with_other_attention(on_device, name):
    """Right padding changes nothing for the tokens before it."""
    kept, ids = (torch.arange(11) < torch.tensor([[11], [8], [9]])).long(), batch_for("Llama")["input_ids"]
    batch = {"input_ids": ids, "attention_mask": kept, "labels": ids.masked_fill(kept == 0, -100)}
    loss, waits = on_device(second_step_with, name, batch)
    assert loss == pytest.approx(build("Llama")(**batch).loss.item(), rel=1e-5)
    assert not waits
