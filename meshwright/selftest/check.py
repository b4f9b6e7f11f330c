"""What a check is, what it is given, and how one rank judges it."""

import math
import textwrap
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import meshwright as mw

_GROUP = 8

_MESSAGE = 600
"""The most characters of an exception that a row shows."""


class SkipCheck(Exception):
    """Raised on all ranks, with the reason, by a check that cannot run here."""


class Comparison(NamedTuple):
    """A result and its reference. The tolerance is relative to the reference's norm; 0 demands the same bits."""

    subject: str
    found: Tensor
    expected: Tensor
    tolerance: float = 0.0


class Timing(NamedTuple):
    """Meshwright's time and torch's for the same work."""

    seconds: float
    torch_seconds: float


Findings = Iterator[Comparison | Timing | str]
"""What a check yields. A string is a note for its row."""


@dataclass(frozen=True)
class CheckSetup:
    """Where the checks run."""

    device: torch.device
    folder: Path | None
    """An empty folder that all ranks see, if there is one."""
    tf32: bool = False
    """Whether this rank's float32 matrix products round their inputs to 10 bits."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def tolerance(self, dtype: torch.dtype, *, whole_model: bool = False) -> float:
        """Return the relative error allowed in attention, or in a whole model's gradients after a few steps.

        In bfloat16, plain torch's own errors reach 6e-3 in the first and 4e-2 in the second. TF32 has three more bits,
        but may truncate. Tensor cores also truncate their sums, so float32 gets more room on a GPU.
        """
        single = 4e-3 if self.tf32 else 5e-5 if self.on_gpu else 1e-5
        return (1.5e-2 if dtype == torch.bfloat16 else single) * (5 if whole_model else 1)

    def randn(self, *shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Draw the same values on every rank. They come from the CPU, since kinds of GPU differ in what they draw."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device, dtype)

    def randint(self, low: int, high: int, *shape: int, seed: int) -> Tensor:
        return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.accelerator.synchronize(self.device)


Check = Callable[[CheckSetup], Findings]
"""All ranks run a check together. It goes on after a wrong value, which keeps them in step."""


def line(axis: str) -> mw.Mesh:
    """Return a mesh of all ranks along one axis."""
    return mw.Mesh({axis: mw.world_size()})


def grid(outer: str, inner: str) -> mw.Mesh:
    """Return a mesh of all ranks on two axes, neither of size 1."""
    size = mw.world_size()
    if not (widths := [width for width in range(2, _GROUP + 1) if not size % width and width < size]):
        raise SkipCheck(f"a job of {size} does not split into several groups of 2 to {_GROUP} ranks")
    return mw.Mesh({outer: size // widths[-1], inner: widths[-1]})


def group(axis: str) -> mw.Mesh:
    """Return a mesh of this rank and at most 7 others, for work that would grow with the job.

    The ranks are far apart, so that the mesh spans hosts.
    """
    count = math.ceil(mw.world_size() / _GROUP)
    ranks = range(mw.rank() % count, mw.world_size(), count)
    return mw.Mesh({axis: len(ranks)}, ranks)


@dataclass
class CheckResult:
    """How a check went, on one rank or on all."""

    status: Literal["passed", "failed", "skipped", "not run"] = "passed"
    error: float | None = None
    tolerance: float | None = None
    seconds: float | None = None
    torch_seconds: float | None = None
    note: str = ""


class CheckAttempt(NamedTuple):
    """How a check ended on one rank."""

    result: CheckResult
    raised: str = ""
    """The type and the place of the exception that ended the check, which ranks compare."""
    fatal: bool = False
    """Whether that exception leaves the device or the connections unusable."""


def attempt(check: Check, setup: CheckSetup) -> CheckAttempt:
    """Run a check on this rank."""
    try:
        findings = list(check(setup))
        setup.synchronize()
        return CheckAttempt(_judged(findings))
    except SkipCheck as reason:
        return CheckAttempt(CheckResult("skipped", note=str(reason)), "SkipCheck")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raised = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        fatal = isinstance(error, mw.CommunicationError | torch.distributed.DistError | torch.AcceleratorError)
        message = textwrap.shorten(str(error), _MESSAGE)
        return CheckAttempt(CheckResult("failed", note=f"{raised}: {message}"), raised, fatal)


def severity(error: float, tolerance: float) -> float:
    """Return the error as a multiple of the tolerance. Above 1, it is too large."""
    return error / tolerance if tolerance else math.inf if error else 0.0


def _judged(findings: list[Comparison | Timing | str]) -> CheckResult:
    errors = [(_error(x), x.tolerance, x.subject) for x in findings if isinstance(x, Comparison)]
    error, tolerance, subject = max(errors, key=lambda entry: severity(*entry[:2]))
    result = CheckResult(error=error, tolerance=tolerance, note="; ".join(x for x in findings if isinstance(x, str)))
    result.seconds, result.torch_seconds = next((x for x in findings if isinstance(x, Timing)), (None, None))
    if severity(error, tolerance) > 1:
        result.status, result.note = "failed", f"wrong {subject}"
    return result


def _error(comparison: Comparison) -> float:
    """Return the relative error in norm. It is infinite for a NaN or a wrong shape."""
    found, expected, exact = comparison.found.detach(), comparison.expected.detach(), not comparison.tolerance
    if found.shape != expected.shape or (exact and found.dtype != expected.dtype):
        return math.inf
    if not found.numel() or (exact and torch.equal(_bytes(found), _bytes(expected))):
        return 0.0
    error = (found.double() - expected.double()).norm().item() / (expected.double().norm().item() or 1.0)
    return math.inf if math.isnan(error) or (exact and not error) else error


def _bytes(tensor: Tensor) -> Tensor:
    if tensor.itemsize == 1:  # A copy would mend a bool that holds 2.
        return tensor.view(torch.uint8)
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
