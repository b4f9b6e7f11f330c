"""The interface of a back end: a kernel for one block, and a statement of which calls it can serve."""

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
    """This is the head dim of the queries and keys that the kernel gets. With `qv` it includes the value dim."""
    value_dim: int
    options: frozenset[str]
    """It names the options of `ring_attention` that are on, and has "attn_mask gradient" if one is needed."""
    whole: WholeCall | None = None
    """It is set for flash-attn's functions on plain tensors, which a vendor's operator can serve without the ring."""
    deterministic: bool = False
    """Whether flash-attn's argument or torch's mode asks for the same bits in every run."""


class Backend(ABC):
    """The base class of an attention kernel, which computes a rank's queries against one block of keys at a time.

    Subclass it, and pass an instance to `register_backend`. The ring, the masks and the communication are done for you.
    Tensors are (batch, heads, seq, dim).

    Example:
        >>> class Dense(mw.attention.Backend):
        ...     def refusal(self, request):
        ...         return "it has no options" if request.options else None
        ...     def preferred(self, request):
        ...         return False
        ...     def forward(self, block, out, lse):
        ...         scores = block.q @ block.k.mT * block.scores.scale
        ...         self.merge(out, lse, scores.softmax(-1) @ block.v, scores.logsumexp(-1))
        ...     def backward(self, block, upstream, gradients):
        ...         weights = (block.q @ block.k.mT * block.scores.scale - upstream.lse[..., None]).exp()
        ...         dscores = weights * (upstream.grad @ block.v.mT - upstream.delta[..., None]) * block.scores.scale
        ...         gradients.q.add_(dscores @ block.k)
        ...         gradients.k.add_(dscores.mT @ block.q)
        ...         gradients.v.add_(weights.mT @ upstream.grad)
        >>> mw.attention.register_backend("dense", Dense())
        >>> qkv = torch.randn(3, 1, 6, 2, 4, requires_grad=True)
        >>> grads = [torch.autograd.grad(mw.ring_attention(*qkv, backend=b).sum(), qkv)[0] for b in ("dense", "auto")]
        >>> torch.allclose(*grads, atol=1e-5)
        True
    """

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Return why this back end cannot serve a call, as in "it has no softcap", or None if it can.

        Args:
            request: The call's device, dtype, head dims and options. It is the same on all ranks.
        """

    def preferred(self, request: Request) -> bool:
        """Return whether backend="auto" may choose this back end for a call that it can serve. By default it may.

        Args:
            request: The call, as in `refusal`.
        """
        return True

    @abstractmethod
    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        """Merge the attention to one block of keys into the running result, in place. `merge` can do the last step.

        Args:
            block: The queries, keys and values, with the mask and the scale.
            out: The running result, in float32 or wider. It is 0 in a row that has seen no key.
            lse: The running log-sum-exp, (batch, heads, seq). It is -inf in a row that has seen no key.
        """

    def forward_alone(self, block: Block) -> tuple[Tensor, Tensor] | None:
        """Return a block's own result and lse as new tensors, if one call of a kernel gives them. By default, None.

        It is asked while there is no running result yet. That saves a merge, whose passes over a float32 result would
        at a few thousand keys move more bytes than the kernel does.

        Args:
            block: The block, as in `forward`.
        """
        return None

    @abstractmethod
    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        """Add one block's contribution to the gradients, in place.

        Args:
            block: The block, as in `forward`.
            upstream: The result's gradient, and each query's result, lse and delta over all its keys.
            gradients: The sums to add to, in float32 or wider.
        """

    @staticmethod
    def merge(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
        """Merge the attention to one set of keys into the attention to another, in place.

        Args:
            out, lse: The running result and its log-sum-exp, which are updated.
            block_out, block_lse: The result and the log-sum-exp over the new keys.
        """
        total = torch.logaddexp(lse, block_lse)
        finite = total.clamp(min=torch.finfo(lse.dtype).min)
        out.mul_((lse - finite).exp_().unsqueeze(-1)).addcmul_(block_out, (block_lse - finite).exp_().unsqueeze(-1))
        lse.copy_(total)


def refuse_options(request: Request, options: set[str] | frozenset[str]) -> str | None:
    """Return a refusal that names those of these options that the call uses, or None if it uses none."""
    used = sorted(request.options & options)
    return f"it has no {' and no '.join(used)}" if used else None
