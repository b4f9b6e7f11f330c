"""Fused experts, as transformers writes them, with each rank running its own on the tokens that chose them."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshwright.base import torch_compat
from meshwright.parallel.expert_parallel.routing import dispatch_tokens, expert_of_each_row
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard


def is_fused_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' experts interface, which promises the weighted sum of the chosen experts."""
    own, count = list(module.parameters(recurse=False)), getattr(module, "num_experts", None)
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return False
    return len(own) == len(list(module.parameters())) > 0 and all(x.shape[:1] == (count,) for x in own)


def expert_axes(mesh: Mesh) -> list[str]:
    """Ranks along "tp" would otherwise repeat each other's work, so they take different experts too."""
    return [axis for axis in ("ep", "tp") if axis in mesh.axes and mesh.count([axis]) > 1]


@dataclass(eq=False)
class OwnExperts(ForwardWrapper):
    """Runs the module's own forward as if it had this rank's experts only, and each token one choice of weight 1."""

    module: Any
    mesh: Mesh
    token_mesh: Mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tokens, choices, weights = inspect.signature(self.inner).bind(*args, **kwargs).arguments.values()
        if not isinstance(tokens, DistTensor):
            tokens = reshard(tokens, Layout.of(self.token_mesh))
        module, total = self.module, self.module.num_experts
        routed = dispatch_tokens(tokens, choices, total, self.mesh, expert_axes(self.mesh))
        parameters, out = dict(module.named_parameters(recurse=False, remove_duplicate=False)), routed.tokens
        try:
            for name, parameter in parameters.items():
                torch_compat.set_tensor(module, name, routed.local(parameter))
            module.num_experts = len(routed.experts)
            if len(out):
                own = expert_of_each_row(torch.tensor([routed.counts], device="cpu"), out.device)
                out = self.inner(out, own[:, None], out.new_ones(len(out), 1, dtype=weights.dtype))
        finally:
            module.num_experts = total
            for name, parameter in parameters.items():
                torch_compat.set_tensor(module, name, parameter)
        return routed.combine(out, weights)
