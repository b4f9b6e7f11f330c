"""Runs a module of fused experts so that each rank computes only its own, on the tokens that chose them."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.parallel.expert_parallel.routing import dispatch_tokens, expert_of_each_row
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import WHOLE, Partition
from meshwright.tensor.dispatch.flops import Product, report_product
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard


def expert_axes(mesh: Mesh) -> list[str]:
    """Return the axes that split the experts. "tp" is one, or its ranks would repeat each other's work."""
    return [axis for axis in ("ep", "tp") if axis in mesh.axes and mesh.count([axis]) > 1]


def expert_layout(mesh: Mesh) -> Layout:
    """Return the unsharded layout of a parameter whose first dim is the experts."""
    return Layout.of(mesh, [Partition.chunks(expert_axes(mesh))])


def stacked_parameters(module: Any) -> list[Tensor]:
    """Return the parameters of fused experts that have a row for each expert. The rest, as a norm's, are shared."""
    below = [x for child in module.children() for x in child.parameters()]
    return [*module.parameters(recurse=False), *(x for x in below if x.ndim > 1 and len(x) == module.num_experts)]


def parameter_slots(module: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Return each parameter below a module, after the module and the attribute that hold it."""
    return [(m, *pair) for m in module.modules() for pair in m.named_parameters(recurse=False, remove_duplicate=False)]


def report_experts(tokens: Layout, count: int, mesh: Mesh, multiplications: int) -> None:
    """Tell watchers of the experts' products. They count as if the router chose all experts equally often."""
    own, rows = tokens.mesh, dict(tokens.dims).get(0, WHOLE)
    if mesh != own or {*rows.axes} & {*expert_axes(mesh)}:
        rows = WHOLE
    others = [axis for axis in own.axes if axis not in rows.axes]
    splits = (rows, count), (Partition.chunks(others), own.count(others))
    report_product(Product(2 * multiplications, own, splits, count))


def run_local_experts(module: Any, mesh: Mesh, token_mesh: Mesh, forward: Method, args: Args, kwargs: Kwargs) -> Any:
    """Route the tokens over `mesh`, and run the module's own forward on those that arrive.

    For that call the module seems to have only this rank's experts, and each token one choice of weight 1.
    """
    tokens, choices, weights = inspect.signature(forward).bind(*args, **kwargs).arguments.values()
    if not isinstance(tokens, DistTensor):
        tokens = reshard(tokens, Layout.of(token_mesh))
    total = module.num_experts
    routed = dispatch_tokens(tokens, choices, total, mesh, expert_axes(mesh))
    slots, stacked, out = parameter_slots(module), set(stacked_parameters(module)), routed.tokens
    each = sum(x.numel() for x in stacked if x.ndim > 2) // total
    report_experts(tokens.layout, len(tokens), mesh, choices.numel() * each)
    try:
        for owner, name, x in slots:
            torch_compat.set_tensor(owner, name, routed.local(x) if x in stacked else routed._whole(x))
        module.num_experts = len(routed.experts)
        if len(out):
            own = expert_of_each_row(torch.tensor([routed.counts], device="cpu"), out.device)
            out = forward(out, own[:, None], out.new_ones(len(out), 1, dtype=weights.dtype))
    finally:
        module.num_experts = total
        for slot in slots:
            torch_compat.set_tensor(*slot)
    return routed.combine(out, weights)
