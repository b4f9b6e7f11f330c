"""What the rules of convolutions, pooling and padding share: each rank runs the operator on its shard and a halo.

A forward operator takes the image first. A backward one takes the result's gradient and then the image, and returns the
image's gradient first. A sequence counts as an image of one dim.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from meshwright.placement.region import Span, length
from meshwright.tensor.debug import ImplicitTag
from meshwright.tensor.dispatch.call import Kernel, OpCall, Operand, OpStrategy, as_list, tensors_in
from meshwright.tensor.dispatch.signature import Derived, Labels
from meshwright.tensor.halo import Halo, HaloParts
from meshwright.tensor.windows import Window, inputs_of_shards, own_results, result_partition

Windows = Mapping[int, Window]
"""This has a window for each of the image's dims that may stay split."""


def is_backward(call: OpCall) -> bool:
    return call.op.name().endswith("_backward")


def image_of(call: OpCall) -> Operand:
    return call.operands[is_backward(call)]


def per_dim(values: Sequence[int], count: int) -> list[int]:
    """Return an argument such as `stride` for each of `count` dims. torch lets one number stand for all."""
    return list(values) * count if len(values) == 1 else list(values)


def image_labels(call: OpCall, count: int, windows: Windows) -> tuple[Labels, Labels]:
    """Return the labels of the last `count` dims of the image, and of the result."""
    shape = image_of(call).shape
    dims = [dim if dim in windows and shape[dim] else None for dim in range(len(shape) - count, len(shape))]
    return dims, [
        None if dim is None else Derived(dim, partial(result_partition, windows[dim], shape[dim], call.mesh))
        for dim in dims
    ]


class SplitImage:
    """Runs a call on each rank's part of an image, under the layouts that were chosen for it."""

    def __init__(self, call: OpCall, strategy: OpStrategy, windows: Windows) -> None:
        self._backward, self._mesh, self._tag = is_backward(call), call.mesh, ImplicitTag(call.op)
        self.shape, self._layout = image_of(call).shape, strategy.inputs[self._backward]
        self._operand_shapes = [operand.shape for operand in call.operands]
        self._outputs = list(zip(call.outputs, strategy.outputs, strict=True))
        self._returns_one = isinstance(call.meta_result, Tensor)
        self._dims = {dim: (windows[dim], partition) for dim, partition in self._layout.dims if dim in windows}
        self._inputs = {dim: inputs_of_shards(w, self.shape[dim], call.mesh, p) for dim, (w, p) in self._dims.items()}
        self._own_results = cache(self._find_own_results)

    def inputs(self, rank: int) -> dict[int, Span]:
        """Return, for each split dim, the indices of the image that a rank gives the operator."""
        return {dim: self._inputs[dim][self._mesh.index(p.axes, rank)] for dim, (_, p) in self._dims.items()}

    def kernel(self, local: Kernel, *, reads_image: bool = True) -> Kernel:
        """Return the kernel that runs `local` with a halo. Some backward operators read only the image's shape."""
        halo = Halo(self.shape, self._layout, self._inputs, self._tag)
        # The image's gradient may be Partial where the image is not.
        grad_halo = Halo(self.shape, self._outputs[0][1], self._inputs, self._tag) if self._backward else halo

        def forward(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
            args[0] = halo.fetch(args[0], rank)
            if self._is_idle(args):
                return self._packed(self._zeros(args[0], rank))
            return self._packed([self._cropped(x, rank) for x in as_list(local(args, kwargs, rank))])

        def backward(args: list[Any], kwargs: dict[str, Any], rank: int) -> Any:
            image, inputs = args[1], self.inputs(rank)
            shape = [length(inputs[dim]) if dim in inputs else size for dim, size in enumerate(image.shape)]
            args[1] = halo.fetch(image, rank) if reads_image or not inputs else image.new_empty(shape)
            if self._is_idle(args):
                first, *others = self._zeros(image, rank)
                grads: list[Any] = [None if first is None else first.new_zeros(shape), *others]
            else:
                grads = as_list(local([self.uncropped(args[0], rank), *args[1:]], kwargs, rank))
            if self._outputs[0][0] is not None:
                grads[0] = grad_halo.give_back(grads[0], rank)
            return self._packed(grads)

        return backward if self._backward else forward

    def uncropped(self, x: Tensor, rank: int) -> Tensor:
        """Return a shard of the result, or of its gradient, with zeros for the results that the rank dropped."""
        for dim, selection in self._own_results(rank).items():
            [x] = selection.spread(dim, x)
        return x

    def _cropped(self, x: Tensor, rank: int) -> Tensor:
        for dim, selection in self._own_results(rank).items():
            x = selection.pick(dim, x)
        return x

    def _find_own_results(self, rank: int) -> dict[int, HaloParts]:
        found = {}
        for dim, inputs in self.inputs(rank).items():
            (window, partition), size = self._dims[dim], self.shape[dim]
            results = result_partition(window, size, self._mesh, partition).span(window.results(size), self._mesh, rank)
            ranges = [(0, part) for part in own_results(window, size, inputs, results)]
            found[dim] = HaloParts([window.results(length(inputs))], ranges)
        return found

    def _is_idle(self, args: list[Any]) -> bool:
        """Return whether the rank has nothing of some dim, which torch's kernels would refuse."""
        shapes = zip(self._operand_shapes, tensors_in(args), strict=True)
        return any(size and not local for shape, x in shapes for size, local in zip(shape, x.shape, strict=True))

    def _zeros(self, beside: Tensor, rank: int) -> list[Any]:
        return [
            None if out is None else beside.new_zeros(layout.local_shape(out.shape, rank), dtype=out.dtype)
            for out, layout in self._outputs
        ]

    def _packed(self, results: list[Any]) -> Any:
        return results[0] if self._returns_one else tuple(results)
