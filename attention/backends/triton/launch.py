"""A block's kernel launches: one forward, and two backward, or three with a bias that needs a gradient."""

from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from meshwright.attention.backends.block import Block, Gradients, Upstream
from meshwright.attention.backends.triton import backward, forward
from meshwright.attention.backends.triton.operands import BlockOperands, operands_of, rows_contiguous, view, visits_of
from meshwright.attention.backends.triton.tilings import KernelName, TileConfig, tilings


class KernelLaunch(NamedTuple):
    kernel: KernelName
    block: Block
    operands: BlockOperands
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    """The kernel adds to these. The first has the batch and the heads that the grid covers."""

    def tilings(self, target: str) -> tuple[TileConfig, ...]:
        q, _, v, _, scores = self.block
        extras = any(x is not None for x in (scores.slopes, scores.bias, scores.dropout))
        return tilings(target, self.kernel, max(q.shape[3], v.shape[3]), q.itemsize, extras)

    def start(self, target: str, tiling: TileConfig, *, compile_only: bool = False) -> Any:
        """Launch the kernel with this tiling, or only compile it, and return the compiled kernel."""
        q, shape = self.block.q, self.results[0].shape
        by_keys = self.kernel in ("key_gradients", "bias_gradient")
        visits = visits_of(self.block, tiling.height, tiling.width, by_keys=by_keys)
        arguments: list[Any] = [self.operands, visits, *map(view, self.inputs + self.results)]
        programs = prod(shape[:2]) * visits.tiles
        if self.kernel == "bias_gradient":
            arguments += [tuple(shape[:3]), tuple(q.shape[dim] // shape[dim] for dim in range(3))]
            programs *= -(-shape[2] // tiling.height)
        # Triton's default would round float32 to 10 bits. AMD's matrix cores take it whole.
        precision = "tf32x3" if q.itemsize == 4 and target.startswith("sm") else "ieee"
        kernel = getattr(forward if self.kernel == "attend" else backward, self.kernel)
        # The grid's first dim is the only one that may exceed 65,535.
        return kernel.run(
            *arguments,
            HEIGHT=tiling.height,
            WIDTH=tiling.width,
            PRECISION=precision,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            grid=(programs,),
            warmup=compile_only,
        )


def forward_launches(block: Block, out: Tensor, lse: Tensor) -> list[KernelLaunch]:
    return [KernelLaunch("attend", block, operands_of(block), (), (out, lse))]


def backward_launches(block: Block, upstream: Upstream, gradients: Gradients) -> list[KernelLaunch]:
    shared = block, operands_of(block), (rows_contiguous(upstream.grad), upstream.lse, upstream.delta)
    found = [
        KernelLaunch("query_gradient", *shared, (gradients.q,)),
        KernelLaunch("key_gradients", *shared, gradients[1:3]),
    ]
    return found if gradients.bias is None else [*found, KernelLaunch("bias_gradient", *shared, (gradients.bias,))]
