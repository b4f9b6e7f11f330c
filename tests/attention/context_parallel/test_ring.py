"""What a ring sends and holds, its precision, and its life on real processes."""

import weakref
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import meshwright as mw
from meshwright.attention.backends import cpu
from meshwright.attention.context_parallel import ring
from meshwright.base import torch_compat
from tests.attention.dense import dense_attention, needs_redispatch
from tests.attention.problems import on_ring, sized, split_as
from tests.layouts import bytes_moved, messages_to, on


def solved_on_four(cases):
    return [problem.solve(place=split_as(layout), strategy=strategy) for problem, layout, strategy in cases]


@pytest.mark.usefixtures("both_ways")
def test_rings_of_real_processes(four_processes):
    long = sized(1201, batch=1, dim=64, causal=True)
    rich = sized(301, cu_seqlens=[0, 70, 70, 299], window_size=(90, 3), dropout_p=0.1, softcap=2.0, with_lse=True)
    rich.arguments |= {"learnable_sink": torch.randn(6).double(), "attn_mask": torch.randn(6, 1, 301).double()}
    cases = [(long, on({"cp": 4}, f"_, {split}"), "ring") for split in ("cp", "zigzag(cp)")]
    cases += [(rich, on({"cp": 4}, "_, striped(cp, 7)"), name) for name in ("ring", "ulysses", "hybrid", "all-gather")]
    cases += [(long, on({"dp": 2, "cp": 2}, "dp, zigzag(cp)"), "auto")]
    expected = {id(problem): problem.expected() for problem in (long, rich)}
    assert_close(four_processes(solved_on_four, cases), [[expected[id(case[0])] for case in cases]] * 4)


@pytest.mark.parametrize("backend", ["fused", "portable"])
@pytest.mark.parametrize("causal", [False, True])
def test_plain_strided_tensors_longer_than_a_tile(backend, causal):
    problem = sized(600, 1100, batch=1, v_dim=3, causal=causal)
    strided = problem.solve(place=lambda _, x: x.transpose(1, 3).contiguous().transpose(1, 3), backend=backend)
    assert_close(strided, problem.expected())


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"heads": 0}, {"k_len": 0}, {"q_len": 0, "k_len": 3}])
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_empty_inputs_do_not_reach_the_kernel_that_they_would_kill(sizes, strategy):
    problem = sized(**({"q_len": 5, "causal": True} | sizes))
    found = on_ring(problem, 2, strategy=strategy)
    shapes = {name: problem.arguments[name].shape for name in "qkv"}
    assert {name: x.shape for name, x in found.items()} == shapes | {"out": shapes["q"]}
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize(
    ("ranks", "strategy"), [(1, "ring"), (4, "ring"), (8, "ring"), (8, "all-gather"), (4, "ulysses")]
)
def test_bfloat16_is_within_twice_the_error_of_one_fused_call(ranks, strategy):
    def fused(q, k, v, causal, return_lse):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    problem = sized(257, dim=32, dtype=torch.bfloat16, causal=True)
    found, theirs = on_ring(problem, ranks, strategy=strategy), problem.solve(fused)
    for name, truth in problem.expected().items():
        assert found[name].dtype == torch.bfloat16
        assert (found[name] - truth).norm() <= 2 * (theirs[name] - truth).norm()


@pytest.mark.parametrize("reentrant", [False, True])
@needs_redispatch
def test_checkpointing_repeats_the_ring_and_its_dropout(reentrant):
    def attention(q, k, v, causal, dropout_p, return_lse):
        sdpa = partial(F.scaled_dot_product_attention, is_causal=causal, dropout_p=dropout_p)
        return checkpoint(sdpa, *(x.transpose(1, 2) for x in (q, k, v)), use_reentrant=reentrant).transpose(1, 2)

    problem = sized(9, kv_heads=6, causal=True, dropout_p=0.1)
    assert_close(on_ring(problem, 2, attention=attention), problem.expected())


@pytest.mark.parametrize("options", [{"softcap": 2.0, "dropout_p": 0.1}, {"window_size": (2, 0)}])
def test_a_selective_checkpoint_keeps_nothing_from_inside_the_kernels(options):
    kept = [torch.ops.aten.bmm.default, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    policy = partial(create_selective_checkpoint_contexts, kept)
    attention, problem = (
        partial(checkpoint, mw.ring_attention, use_reentrant=False, context_fn=policy),
        sized(9, **options),
    )
    assert_close(on_ring(problem, 2, attention=attention, strategy="ring"), problem.expected())


@pytest.mark.parametrize("written", ["out", "k", "a view of k"])
def test_a_write_to_what_backward_needs_raises_as_on_one_device(written):
    def attention(q, k, v, return_lse):
        k = k * 1
        out = mw.ring_attention(q, k, v, strategy="ring")
        {"out": out, "k": k, "a view of k": k[0]}[written].mul_(3)
        return out

    with pytest.raises(RuntimeError, match="inplace"):
        on_ring(sized(8), 2, attention=attention)


def test_ranks_whose_masks_differ_are_named():
    def program():
        q = mw.randn(1, 12, 1, 4, layout=on({"cp": 2}, "_, cp"))
        mw.ring_attention(q, q, q, cu_seqlens=[0, 7 + mw.rank(), 12])

    with pytest.raises(mw.CommunicationError, match=r"(?s)not making the same call.*mask \w+.*mask \w+"):
        mw.simulate(program, 2)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive(scale):
    problem = sized(9, causal=True, softmax_scale=scale)
    assert_close(problem.solve(), problem.expected())


def test_meta_tensors_give_shapes():
    q = torch.empty(2, 9, 4, 8, device="meta", requires_grad=True)
    mw.ring_attention(q, q, q, causal=True, attn_mask=q.new_empty(9, 9)).sum().backward()
    assert q.grad.shape == q.shape


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_rank_holds_all_keys_and_messages_travel_during_compute(ranks, monkeypatch):
    alive, peak, overlapped = ([[] for _ in range(ranks)] for _ in range(3))
    in_flight = [set() for _ in range(ranks)]
    post = ring.post

    def watched_post(sends, receives, tag, group):
        wait, rank, kind = (
            post(sends, receives, tag, group),
            mw.rank(),
            "gradients" if "grad" in tag[0] else "keys",
        )
        if not receives:
            return wait
        if kind == "keys":
            alive[rank].append((weakref.ref(receives[0][1].untyped_storage()), receives[0][1].shape[1]))
            peak[rank].append(72 // ranks + sum(tokens for storage, tokens in alive[rank] if storage() is not None))
        else:
            assert {x.dtype for _, x in (*sends, *receives)} == {torch.float32}
        in_flight[rank].add(kind)
        return lambda: (wait(), in_flight[rank].discard(kind))

    def watched(name, kernel):
        def run(*args, **options):
            overlapped[mw.rank()].append((name, *sorted(in_flight[mw.rank()])))
            return kernel(*args, **options)

        return run

    monkeypatch.setattr(ring, "post", watched_post)
    for name, kernel in [("forward", "cpu_attention"), ("backward", "cpu_attention_backward")]:
        monkeypatch.setattr(torch_compat, kernel, watched(name, getattr(torch_compat, kernel)))
    on_ring(sized(72, dtype=torch.bfloat16), ranks, strategy="ring")
    assert all(max(held) < 72 for held in peak)
    steps = {2: 3, 3: 4, 4: 3}[ranks]
    forward = [("forward", "keys")] * steps + [("forward",)]
    backward = [("backward", "keys")] * 2 + [("backward", "gradients", "keys")] * (steps - 2)
    assert overlapped == [[*forward, *backward, ("backward", "gradients")]] * ranks


@pytest.mark.parametrize(
    ("which", "rows", "value"), [(1, slice(4, None), -torch.inf), (0, 2, torch.nan), (2, 5, torch.inf)]
)
def test_values_that_are_not_finite_come_out_as_on_one_device(which, rows, value):
    inputs = [x.abs() for x in sized(9, dtype=torch.float32).arguments.values()]
    inputs[which][:, rows] = value

    def program():
        return mw.ring_attention(*(mw.distribute(x, on({"cp": 2}, "_, zigzag(cp)")) for x in inputs), strategy="ring")

    assert_close(mw.simulate(lambda: program().full(), 2)[0], dense_attention(*inputs).float(), equal_nan=True)


@pytest.mark.parametrize(("ranks", "merges"), [(1, 0), (4, 3)])
def test_the_first_block_is_merged_into_nothing(ranks, merges, monkeypatch):
    merged, merge, problem = [], mw.attention.Backend.merge, sized(32, causal=True)
    monkeypatch.setattr(mw.attention.Backend, "merge", staticmethod(lambda *args: (merged.append(1), merge(*args))))
    assert_close(on_ring(problem, ranks, strategy="ring"), problem.expected())
    assert len(merged) == ranks * merges


def test_a_first_token_of_zeros_stays_in_the_fused_kernel(monkeypatch):
    problem = sized(8, causal=True, with_lse=True)
    problem.arguments["q"][:, 0] = 0
    monkeypatch.delattr(cpu, "forward_tiles")
    assert_close(problem.solve(), problem.expected())


def test_finite_inputs_whose_scores_overflow_have_an_lse_of_minus_infinity():
    q = torch.full((1, 4, 1, 8), 1e30)
    assert mw.ring_attention(q, -q, q, return_lse=True)[1].isneginf().all()


def communication(problem, layout, measure=bytes_moved, topology=None, **more):
    def program():
        mw.set_topology(topology)
        arguments = {name: split_as(layout)(name, x) for name, x in problem.arguments.items()}
        with mw.strict(communication=True):
            return measure(lambda: mw.ring_attention(**arguments, **more))[1]

    return mw.simulate(program, layout.mesh.size)


@pytest.mark.parametrize(
    ("mask", "tokens"),
    [
        ({"causal": True}, [0, 10, 20, 30]),
        ({"window_size": (3, 1)}, [1, 4, 4, 3]),
        ({"window_size": (3, 0), "sink_token_length": 2}, [0, 5, 5, 5]),
        ({"attention_chunk": 20, "causal": True}, [0, 10, 0, 10]),
        ({"cu_seqlens": [0, 10, 24, 40]}, [0, 4, 20, 6]),
        ({"key_padding_mask": (torch.arange(40) < 12)[None]}, [2, 10, 12, 12]),
    ],
)
@pytest.mark.parametrize("strategy", ["ring", "all-gather"])
def test_keys_go_only_to_ranks_that_see_them(mask, tokens, strategy):
    token = 2 * 2 * 2 * 8 * 8
    assert communication(sized(40, **mask), on({"cp": 4}, "_, cp"), strategy=strategy) == [token * n for n in tokens]


def test_an_all_gather_is_one_round(monkeypatch):
    rounds, post = [], ring.post
    monkeypatch.setattr(ring, "post", lambda sends, *rest: (rounds.append(len(sends)), post(sends, *rest))[1])
    communication(sized(40), on({"cp": 4}, "_, cp"), strategy="all-gather")
    assert rounds == [6] * 4


@pytest.mark.parametrize(
    ("heads", "kv_heads", "each"), [(8, 8, [2] * 4), (8, 2, [2] * 4), (7, 7, [2, 2, 2, 1]), (3, 1, [1, 1, 1, 0])]
)
def test_ulysses_deals_out_heads_that_do_not_divide(heads, kv_heads, each, monkeypatch):
    seen, forward = [0] * 4, torch_compat.cpu_attention

    def watched(q, k, *rest, **options):
        assert q.shape[2] == k.shape[2] == 40
        seen[mw.rank()] += q.shape[1]
        return forward(q, k, *rest, **options)

    monkeypatch.setattr(torch_compat, "cpu_attention", watched)
    communication(sized(40, heads=heads, kv_heads=kv_heads), on({"cp": 4}, "_, zigzag(cp)"), strategy="ulysses")
    assert seen == each


@pytest.mark.parametrize("layout", [on({"ring": 3, "heads": 2}, "_, ring*heads"), on({"cp": 4}, "_, cp")])
def test_a_hybrid_shards_heads_along_the_inner_axis_and_rings_along_the_outer(layout):
    for rank, messages in enumerate(communication(sized(24), layout, messages_to, strategy="hybrid")):
        assert {peer for peer, _ in messages} == {rank ^ 1, *range(rank % 2, layout.mesh.size, 2)} - {rank}


@pytest.mark.parametrize(
    ("problem", "hosts", "expected"),
    [
        (sized(64, heads=8, kv_heads=8), None, "ulysses"),
        (sized(64, heads=8, kv_heads=1), None, "ring"),
        (sized(64, heads=1, kv_heads=1, causal=True), None, "ring"),
        (sized(64, heads=8, kv_heads=8, window_size=(1, 0)), None, "ring"),
        (sized(64, heads=8, kv_heads=2), mw.Topology(2), "hybrid"),
    ],
)
def test_the_default_takes_the_cheapest_strategy_that_keeps_the_keys_split(problem, hosts, expected):
    found = partial(communication, problem, on({"cp": 4}, "_, cp"), messages_to, hosts)
    assert [name for name in ("ring", "ulysses", "hybrid") if found(strategy=name) == found()] == [expected]


def test_a_split_descale_factor_leaves_the_result_laid_out_like_q():
    def program():
        whole = mw.distribute(q, on({"x": 2}, "_"))
        out = mw.ring_attention(whole, q, q, q_descale=mw.full((2, 1), 3.0, on({"x": 2}, "x")))
        assert out.layout == whole.layout
        return out.full()

    q = torch.randn(2, 5, 1, 4)
    expected = torch.softmax(3 * q[:, :, 0] @ q[:, :, 0].mT / 2, -1) @ q[:, :, 0]
    torch.testing.assert_close(mw.simulate(program, 2), [expected[:, :, None]] * 2)
