"""Picks the device that the checks run on, and gathers the facts about it that head the report."""

import os
import platform
import re
import socket
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.comm.settings import collectives


@contextmanager
def connected() -> Iterator[torch.device]:
    """Start the default group as any program would, and give this rank's device.

    A single process gets a group of one for the time being, because FSDP2 needs it.
    """
    mw.zeros(1, layout=mw.Layout(mw.Mesh({"x": mw.world_size()}), "_"))
    if alone := not dist.is_initialized():
        has_gpu = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_gpu else "gloo", rank=0, world_size=1, store=dist.HashStore()
        )
    on_gpu = "nccl" in dist.get_backend_config()
    try:
        yield torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    finally:
        if alone:
            dist.destroy_process_group()


def uses_tf32(device: torch.device) -> bool:
    """Test whether float32 products are rounded, as some containers' variables make them whatever torch is told."""
    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).to(device)
    exact = x.double() @ x.double()
    return bool((x @ x - exact).norm() > 2e-5 * exact.norm())


def host() -> str:
    """Identify this host. Containers on different hosts may share a name, but not torchrun's node rank."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}"


def facts(device: torch.device, tf32: bool) -> dict[str, str | None]:
    """Describe this rank's hardware and software."""
    on_gpu = device.type == "cuda"
    unused = ", since this host has no GPU with NCCL for each rank" if torch.cuda.is_available() else ""
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU ({_processor()}){unused}",
        "backend": "nccl" if on_gpu else "gloo",
        "collectives": collectives(),
        "matmul": "TF32" if tf32 else "float32",
        "meshwright": _own_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda if on_gpu else None,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if on_gpu else None,
        "triton": _version("triton"),
    }


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace")):
            return found[1]
    return platform.machine()


def _own_version() -> str | None:
    """Prefer a checkout's own version, since the checkout need not be installed, and another release may be."""
    with suppress(OSError, ValueError, KeyError):
        project = tomllib.loads((Path(mw.__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
        if project["name"] == "meshwright":
            return str(project["version"])
    return _version("meshwright")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
