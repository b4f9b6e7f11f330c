"""Times gathers, attention and a training step beside torch's own. The results of the two must agree as well."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

import meshwright as mw
from meshwright.demo.model import ByteTransformer
from meshwright.selftest.check import Check, CheckSetup, Comparison, Findings, SkipCheck, Timing, group, line

_WARMUPS, _ROUNDS = 2, 3


def checks() -> dict[str, Check]:
    return {
        "time of a small all-gather": partial(_gather, cpu_bytes=2**14, gpu_bytes=2**20),
        "time of a large all-gather": partial(_gather, cpu_bytes=2**22, gpu_bytes=2**28),
        "time of attention on one device": _attention,
        "time of ring attention": _ring_attention,
        "time of a training step": _step,
    }


def _race(
    setup: CheckSetup, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], tolerance: float = 0
) -> Findings:
    """Time both functions and compare their last results. The two take turns, so that drift slows both.

    On a GPU a turn has several calls, so that the host runs ahead of the device as it does in a real loop.
    """
    calls, last = 5 if setup.on_gpu else 1, {}
    seconds: dict[Callable[[], Tensor], list[float]] = {ours: [], theirs: []}
    for _ in range(_WARMUPS + _ROUNDS):
        for run, turns in seconds.items():
            setup.synchronize()
            dist.all_reduce(torch.zeros(1, device=setup.device))  # All ranks start together.
            setup.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                last[run] = run()
            setup.synchronize()
            turns.append((time.perf_counter() - start) / calls)
    yield Timing(*(statistics.median(turns[_WARMUPS:]) for turns in seconds.values()))
    found = result.full() if isinstance(result := last[ours], mw.DistTensor) else result
    yield Comparison("result, beside torch's,", found, last[theirs], tolerance)


def _dtype(setup: CheckSetup) -> torch.dtype:
    return torch.bfloat16 if setup.on_gpu else torch.float32


def _gather(setup: CheckSetup, cpu_bytes: int, gpu_bytes: int) -> Findings:
    size = mw.world_size()
    if size == 1:
        raise SkipCheck("it needs 2 ranks")
    own = setup.randn(max((gpu_bytes if setup.on_gpu else cpu_bytes) // 4 // size, 1), seed=mw.rank())
    ours = mw.from_local(own, mw.Layout(line("x"), "x"), (size * len(own),)).full
    # torch 2.14 deprecates the older name.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def theirs() -> Tensor:
        all_gather(whole := own.new_empty(size * len(own)), own)
        return whole

    yield from _race(setup, ours, theirs)
    yield f"{size * own.nbytes:,} bytes in all, beside torch.distributed"


def _attention(setup: CheckSetup, mesh: mw.Mesh | None = None) -> Findings:
    """Time causal attention, forward and backward. torch has the whole sequence on each device."""
    share, heads, dim = (4096, 16, 128) if setup.on_gpu else (128, 4, 32)
    tokens, dtype = share * (mesh.size if mesh else 2), _dtype(setup)
    generator = torch.Generator(setup.device).manual_seed(0)
    whole = torch.randn(4, 1, tokens, heads, dim, generator=generator, device=setup.device, dtype=dtype).unbind()
    split = whole
    if mesh:
        # The first rank's values count, in case its GPU is of another kind.
        split = tuple(mw.distribute(x, mw.Layout(mesh, "_, zigzag(cp)"), src=mesh.ranks[0]) for x in whole)
        whole = tuple(x.full() for x in split if isinstance(x, mw.DistTensor))

    def run(attend: Callable[..., Tensor], tensors: tuple[Tensor, ...]) -> Tensor:
        inputs = [x.detach().requires_grad_() for x in tensors[:3]]
        torch.autograd.grad(out := attend(*inputs), inputs, tensors[3])
        return out.detach()

    ours = partial(run, partial(mw.ring_attention, causal=True, strategy="ring"), split)
    yield from _race(setup, ours, partial(run, _sdpa, whole), setup.tolerance(dtype))
    where = f"on {mesh.size} ranks, beside SDPA on one" if mesh else "beside SDPA"
    yield f"{tokens:,} tokens, {where}"


def _ring_attention(setup: CheckSetup) -> Findings:
    if mw.world_size() == 1:
        raise SkipCheck("it needs 2 ranks")
    return _attention(setup, group("cp"))


def _sdpa(*inputs: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _step(setup: CheckSetup) -> Findings:
    from torch.distributed import fsdp  # The import takes a second, which other commands should not pay.

    tokens, width, heads = (2048, 2048, 16) if setup.on_gpu else (32, 128, 4)
    torch.manual_seed(0)
    ours = ByteTransformer(tokens, width, layers=4, heads=heads, kv_heads=heads // 4).to(setup.device)
    theirs, dtype, count = copy.deepcopy(ours), _dtype(setup), sum(x.numel() for x in ours.parameters())
    mw.fully_shard(ours, line("fsdp"), compute_dtype=dtype)
    mesh = dist.init_device_mesh(setup.device.type, (mw.world_size(),))
    for module in (*theirs.blocks, theirs):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32))
    ids = setup.randint(0, 256, 2, tokens, seed=mw.rank())

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        loss = model(input_ids=ids, labels=ids)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    first, second = (partial(step, x, torch.optim.AdamW(x.parameters(), lr=1e-5)) for x in (ours, theirs))
    yield from _race(setup, first, second, setup.tolerance(dtype, whole_model=True))
    yield f"{count:,} parameters, {ids.numel():,} tokens per rank, beside FSDP2"
