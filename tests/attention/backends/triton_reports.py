"""Compiles the Triton kernels for GPUs that are not there, through the real launcher, and reads the compiler's reports.

`python -m tests.attention.backends.triton_reports sm_90` prints the figures of that target's default tilings.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import meshwright as mw
from meshwright.attention import Backend, attention_call, register_backend
from meshwright.attention.backends.triton.launch import backward_launches, forward_launches
from meshwright.attention.masks import device_mask

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class CompilerReport(NamedTuple):
    tiling: tuple
    shared: int
    tensor_memory: int
    """Columns of it, which only sm_100 has."""
    registers: int
    spilled: int
    """Bytes of stack for each thread."""
    matrix_instructions: set
    pipelined: bool
    atomics: bool


class LaunchRecorder(Backend):
    def __init__(self):
        self.launches = []

    def refusal(self, request):
        return None

    def preferred(self, request):
        return False

    def forward(self, *arguments):
        self.launches = forward_launches(*arguments)

    def backward(self, *arguments):
        self.launches += backward_launches(*arguments)


RECORDER = LaunchRecorder()


def launches(dtype, dim, variant="causal"):
    """The launches of a call, by kernel. "all" turns on every option, and "ones" makes every size 1.

    "unread" has padding and documents that stay on the device.
    """
    if not RECORDER.launches:
        register_backend("recorder", RECORDER)
    batch, tokens, heads, kv_heads = (1, 1, 1, 1) if variant == "ones" else (2, 512, 8, 2)
    q, k, v = (torch.zeros(batch, tokens, n, dim, dtype=dtype, requires_grad=True) for n in (heads, kv_heads, kv_heads))
    options = {"causal": True}
    if variant in ("all", "ones"):
        options |= {"softcap": 30.0, "alibi_slopes": torch.ones(heads), "dropout_p": 0.1}
        options["attn_mask"] = torch.full((heads, tokens, tokens), -1e4, requires_grad=True)
    if variant in ("all", "masks"):
        kept = (torch.arange(tokens) != 100).expand(batch, -1)
        options |= {"window_size": (200, 0), "sink_token_length": 4, "key_padding_mask": kept, "alignment": "top-left"}
        options.setdefault("attn_mask", torch.ones(tokens, tokens, dtype=torch.bool))
    if variant == "unread":
        options |= {"key_padding_mask": torch.ones(batch, tokens) > 0, "cu_seqlens": torch.tensor([0, 9, tokens])}
        options["alignment"] = "top-left"
    with (
        patch.object(device_mask, "HOST_DEVICES", ()),
        patch.object(attention_call, "takes_device_masks", lambda *_: variant == "unread"),
    ):
        mw.ring_attention(q, k, v, **options, backend="recorder").sum().backward()
    return {launch.kernel: launch for launch in RECORDER.launches}


def report(launch, target, tiling=None):
    # Triton keeps what it knows of a target by device, so each target poses as another device.
    driver = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[target]
    )
    triton.runtime.driver.set_active(driver)
    tiling = tiling or launch.tilings(target)[0]
    kernel = launch.start(target, tiling, compile_only=True)
    if target.startswith("gfx"):
        code = kernel.asm["amdgcn"]
        usage = re.search(r"(?s)\.private_segment_fixed_size: *(?P<stack>\d+).*?\.vgpr_count: *(?P<used>\d+)", code)
    else:
        code = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        usage = re.search(r"REG:(?P<used>\d+) STACK:(?P<stack>\d+)", listing)
    return CompilerReport(
        tuple(tiling),
        kernel.metadata.shared,
        getattr(kernel.metadata, "tmem_size", None) or 0,
        int(usage["used"]),
        int(usage["stack"]),
        set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)", code)),
        _pipelined(kernel.asm["ttgir"]) and "cp.async" in code,
        bool(re.search(r"tt\.atomic", kernel.asm["ttir"])),
    )


def _pipelined(ir):
    """Whether every innermost loop fetches both its matrices asynchronously, for a later turn."""
    loops = [body for _, body in re.findall(r"(?ms)^( +)[^\n]*scf\.for (.*?)^\1\}", ir)]
    inner = [body for outer in loops for _, body in re.findall(r"(?ms)^( +)[^\n]*scf\.for (.*?)^\1\}", outer)]
    return bool(inner) and all(
        len(re.findall(r"async_copy_global_to_local[^\n]*tensor<\d+x\d+x", x)) >= 2 for x in inner
    )


if __name__ == "__main__":
    for target in sys.argv[1:]:
        for dim in (64, 128, 256):
            for name, launch in launches(torch.bfloat16, dim).items():
                print(target, dim, name, report(launch, target), flush=True)
