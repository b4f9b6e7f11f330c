"""A back end that passes each call to one of two others: one for the CPU, and one for accelerators."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.attention.backends.backend import Backend, Request
from meshwright.attention.backends.block import Block, Gradients, Upstream


@dataclass(frozen=True)
class ByDevice(Backend):
    cpu: Backend
    accelerator: Backend

    def refusal(self, request: Request) -> str | None:
        return self._on(request.device).refusal(request)

    def preferred(self, request: Request) -> bool:
        return self._on(request.device).preferred(request)

    def forward(self, block: Block, out: Tensor, lse: Tensor) -> None:
        self._on(out.device).forward(block, out, lse)

    def forward_alone(self, block: Block) -> tuple[Tensor, Tensor] | None:
        return self._on(block.q.device).forward_alone(block)

    def backward(self, block: Block, upstream: Upstream, gradients: Gradients) -> None:
        self._on(block.q.device).backward(block, upstream, gradients)

    def _on(self, device: torch.device) -> Backend:
        return self.cpu if device.type == "cpu" else self.accelerator
