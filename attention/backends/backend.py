"""What a back end is: a block kernel, and a statement of the calls that it can serve."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.attention.backends.block import Block, Gradients, Upstream
from meshwright.attention.masks.mask import Mask


class WholeCall(NamedTuple):
    batch: int
    heads: int
    mask: Mask


@dataclass(frozen=True, slots=True)
class Request:
    """What a call asks of a back end. It is the same on all ranks, so that all of them refuse, or none."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    """Of the queries and keys that the kernel gets: with `qv`, the sum of both dims."""
    value_dim: int
    options: frozenset[str]
    """The names of `ring_attention`'s options that are on, and "attn_mask gradient" if one is needed."""
    whole: WholeCall | None = None
    """Given for flash-attn's functions on plain tensors, which a vendor's operator can serve without the ring loop."""
    deterministic: bool = False
    """Whether flash-attn's argument or torch's mode asks for the same bits in every run."""


class Backend(ABC):
    """Attention of a rank's queries to one block of keys."""

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why this back end cannot serve the call, as in "it has no softcap"; None if it can."""

    def preferred(self, request: Request) -> bool:
        """Whether "auto" may take it for a call that it can serve."""
        return True

    @abstractmethod
    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        """Fold the block into the running result, which is in the accumulation dtype.

        A row that has seen no key is (0, -inf). `merge` does the folding for a kernel that returns a result of its own.
        """

    @abstractmethod
    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        """Add the block's terms to `gradients`."""

    @staticmethod
    def merge(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
        """Fold one result into another, in place."""
        total = torch.logaddexp(lse, block_lse)
        finite = total.clamp(min=torch.finfo(lse.dtype).min)
        out.mul_((lse - finite).exp_().unsqueeze(-1)).addcmul_(block_out, (block_lse - finite).exp_().unsqueeze(-1))
        lse.copy_(total)


def refuse_options(request: Request, options: set[str] | frozenset[str]) -> str | None:
    """A refusal of those of these options that the call uses."""
    used = sorted(request.options & options)
    return f"it has no {' and no '.join(used)}" if used else None
