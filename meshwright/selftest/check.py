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


class Skip(Exception):
    """Raised on all ranks, with the reason, by a check that cannot run here."""


class Comparison(NamedTuple):
    """The tolerance is a share of the expected values' norm. With 0, dtype and bits must be equal."""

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
class Setup:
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
        """For attention, or for a model's gradients after a few steps.

        In bfloat16, plain torch's own errors reach 6e-3 in the first and 4e-2 in the second. TF32 has three more bits,
        but may truncate. Tensor cores also truncate their sums, so float32 gets more room on a GPU.
        """
        single = 4e-3 if self.tf32 else 5e-5 if self.on_gpu else 1e-5
        return (1.5e-2 if dtype == torch.bfloat16 else single) * (5 if whole_model else 1)

    def randn(self, *shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The same values on every rank. They are drawn on the CPU, since kinds of GPU differ in what they draw."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device, dtype)

    def randint(self, low: int, high: int, *shape: int, seed: int) -> Tensor:
        return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.accelerator.synchronize(self.device)


Check = Callable[[Setup], Findings]
"""All ranks run it together. It goes on after a wrong value, which keeps them in step."""


def line(axis: str) -> mw.Mesh:
    """All ranks along one axis."""
    return mw.Mesh({axis: mw.world_size()})


def grid(outer: str, inner: str) -> mw.Mesh:
    """All ranks on two axes, neither of size 1."""
    size = mw.world_size()
    if not (widths := [width for width in range(2, _GROUP + 1) if not size % width and width < size]):
        raise Skip(f"a job of {size} does not split into several groups of 2 to {_GROUP} ranks")
    return mw.Mesh({outer: size // widths[-1], inner: widths[-1]})


def group(axis: str) -> mw.Mesh:
    """This rank among at most 8, for work that would grow with the job. They are far apart, so as to span hosts."""
    count = math.ceil(mw.world_size() / _GROUP)
    ranks = range(mw.rank() % count, mw.world_size(), count)
    return mw.Mesh({axis: len(ranks)}, ranks)


@dataclass
class Result:
    """How a check went, on one rank or on all."""

    status: Literal["passed", "failed", "skipped", "not run"] = "passed"
    error: float | None = None
    tolerance: float | None = None
    seconds: float | None = None
    torch_seconds: float | None = None
    note: str = ""


class Attempt(NamedTuple):
    result: Result
    raised: str = ""
    """The type and the place of the exception that ended the check, which ranks compare."""
    fatal: bool = False
    """Whether that exception leaves the device or the connections unusable."""


def attempt(check: Check, setup: Setup) -> Attempt:
    """Run a check on this rank."""
    try:
        findings = list(check(setup))
        setup.synchronize()
        return Attempt(_judged(findings))
    except Skip as reason:
        return Attempt(Result("skipped", note=str(reason)), "Skip")
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raised = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        fatal = isinstance(error, mw.CommunicationError | torch.distributed.DistError | torch.AcceleratorError)
        message = textwrap.shorten(str(error), _MESSAGE)
        return Attempt(Result("failed", note=f"{raised}: {message}"), raised, fatal)


def severity(error: float, tolerance: float) -> float:
    """Above 1, an error is too large."""
    return error / tolerance if tolerance else math.inf if error else 0.0


def _judged(findings: list[Comparison | Timing | str]) -> Result:
    errors = [(_error(x), x.tolerance, x.subject) for x in findings if isinstance(x, Comparison)]
    error, tolerance, subject = max(errors, key=lambda entry: severity(*entry[:2]))
    result = Result(error=error, tolerance=tolerance, note="; ".join(x for x in findings if isinstance(x, str)))
    result.seconds, result.torch_seconds = next((x for x in findings if isinstance(x, Timing)), (None, None))
    if severity(error, tolerance) > 1:
        result.status, result.note = "failed", f"wrong {subject}"
    return result


def _error(comparison: Comparison) -> float:
    """The norm of the difference over that of the expected values. It is infinite for a NaN or a wrong shape."""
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
