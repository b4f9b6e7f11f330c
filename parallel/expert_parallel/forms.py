"""Finds the experts that a model's own code loops over, and gives each of them to some ranks.

They may be a list of modules, matrices stacked along a first dim, or matrices laid end to end in one flat matrix. A
wrong guess here costs messages and nothing else, since operators give the one-device result in any layout.
"""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from torch import Tensor, nn

from meshwright.parallel.expert_parallel.experts import expert_axes, expert_layout
from meshwright.parallel.model_adapter import ModelAdapter
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition, partition_of_sizes
from meshwright.placement.region import length

_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts?")
_NEED_TENSORS = "apply", "checkpoint", "dispatch_tokens", "local_map", "reshard", "to_local"
_NEED_GRADIENTS = "autograd", "register_hook", "retain_grad"
_HELPER_DEPTH = 3


@dataclass(frozen=True, eq=False)
class Experts:
    """The experts of one layer."""

    module: nn.Module
    count: int
    members: tuple[nn.Module, ...] = ()
    """The experts, if each is a module."""
    names: tuple[str, ...] = ()
    """Otherwise, these parameters of `module` hold them all, one after another along the first dim."""

    def parameters(self) -> Iterator[tuple[Tensor, int | None]]:
        """Yield each parameter with the number of its expert, or with None if it holds them all."""
        yield from ((getattr(self.module, name), None) for name in self.names)
        for number, member in enumerate(self.members):
            yield from ((x, number) for x in member.parameters() if x.ndim)


def experts_in(module: nn.Module, adapter: ModelAdapter, name: str = "") -> Iterator[Experts]:
    """Yield the experts in and below a module, but neither shared ones nor the adapter's fused ones."""
    words = f"{name} {type(module).__name__}".lower()
    if adapter.is_fused_experts(module) or "shared" in name.lower():
        return
    if stacked := _stacked(module, words):
        yield stacked
    children = dict(module.named_children())
    routers = [child for key, child in children.items() if "router" in key or key in ("gate", "gating")]
    scores = {size for router in routers for x in router.parameters() for size in x.shape}
    for key, child in children.items():
        named = "expert" in f"{key} {type(child).__name__}".lower() or "moe" in type(child).__name__.lower()
        if (named or scores) and "shared" not in key.lower() and (listed := _listed(child, None if named else scores)):
            yield listed
        else:
            yield from experts_in(child, adapter, key)


def expert_loops(model: nn.Module, adapter: ModelAdapter) -> dict[nn.Module, list[Experts]]:
    """Return the modules that route tokens to such experts, each with its experts.

    That is the innermost module around them that has other parameters too, the router's.
    """
    modules = adapter.base_modules(model)
    names, found = {module: name for name, module in modules.items()}, dict[nn.Module, list[Experts]]()
    for experts in experts_in(model, adapter):
        if (name := names.get(experts.module)) is None:
            continue
        own = {x for x, _ in experts.parameters()}
        while name and all(x in own or not x.ndim for x in modules[name].parameters()):
            name = name.rpartition(".")[0]
        if _can_be_put_off(modules[name], experts):
            found.setdefault(modules[name], []).append(experts)
    return found


def layouts_of(loops: Iterable[Sequence[Experts]], mesh: Mesh) -> dict[Tensor, Layout]:
    """Return the unsharded layouts of the parameters of these loops' experts."""
    return {
        x: layout_of(len(x), experts.count, number, mesh)
        for found in loops
        for experts in found
        for x, number in experts.parameters()
    }


@lru_cache(maxsize=4096)
def layout_of(rows: int, count: int, number: int | None, mesh: Mesh) -> Layout:
    """Return the layout of a parameter of so many rows, which holds expert `number`, or with None all `count`."""
    axes = tuple(expert_axes(mesh))
    if not axes or (number is None and rows == count):
        return expert_layout(mesh)
    held = held_experts(count, mesh)
    sizes = [len(own) * (rows // count) if number is None else rows * (number in own) for own in held]
    return Layout.of(mesh, [partition_of_sizes(sizes, axes, mesh)])


@lru_cache(maxsize=256)
def held_experts(count: int, mesh: Mesh) -> list[range]:
    """Return the experts of each rank along the expert axes."""
    start, held = 0, []
    for span in Partition.chunks(expert_axes(mesh)).spans(count, mesh):
        held.append(range(start, start := start + length(span)))
    return held


def _listed(module: nn.Module, scores: Collection[int] | None) -> Experts | None:
    """Return a list's experts. If only a router speaks for that, they are alike, and as many as one of `scores`."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    members = tuple(child for child in module.children() if next(child.parameters(), None) is not None)
    parameters = [x for member in members for x in member.parameters()]
    if len(members) < 2 or len(set(parameters)) < len(parameters) or max(x.ndim for x in parameters) != 2:
        return None
    shapes = {tuple(x.shape for x in member.parameters()) for member in members}
    if scores is not None and (len(shapes) > 1 or len(members) not in scores):
        return None
    # Attention marks a list of layers.
    names = {type(part).__name__.lower() for part in module.modules()}
    return None if any("attention" in x or "attn" in x for x in names) else Experts(module, len(members), members)


def _can_be_put_off(loop: nn.Module, experts: Experts) -> bool:
    """Return whether no code of a loop or its experts shows that it needs real tensors, at the time of its call.

    A router's may call an autograd function, since it runs before anything has been put off.
    """
    around = [part for part in loop.modules() if experts.module in part.modules()]
    kinds: set[type] = {type(part) for part in (*around, *(x for member in experts.members for x in member.modules()))}
    return all(_names_in(kind).isdisjoint((*_NEED_TENSORS, *_NEED_GRADIENTS)) for kind in kinds)


@lru_cache(maxsize=1024)
def _names_in(kind: type) -> frozenset[str]:
    """Return the attributes and global names that a module's methods use, with the functions that they call."""
    members = [x for base in kind.__mro__ if not base.__module__.startswith("torch.") for x in vars(base).values()]
    functions = {x for x in members if inspect.isfunction(x) and x.__name__ != "__init__"}
    names: set[str] = set()
    for depth in range(1 + _HELPER_DEPTH):
        reached = []
        for function in filter(inspect.isfunction, map(inspect.unwrap, functions)):
            used = _names_in_code(function.__code__)
            # Libraries' helpers call these for torch's DTensor, as peft's do to read a weight's shape.
            names |= used - {"local_map", "reshard", "to_local"} if depth else used
            reached += _globals_of(function.__globals__, used)
        # This is the `apply` of an autograd function under another name.
        names |= {"apply" for x in reached if inspect.isroutine(x) and getattr(x, "__name__", "") == "apply"}
        functions = {x for x in reached if inspect.isfunction(x) and not _is_framework(x.__module__)}
    return frozenset(names)


def _names_in_code(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in_code(x) for x in code.co_consts if isinstance(x, CodeType)))


def _globals_of(scope: Mapping[str, object], names: set[str]) -> list[object]:
    """Return what these names stand for in a scope, or in a Python module that one of them stands for."""
    found = [scope[name] for name in names if name in scope]
    modules = [vars(x) for x in found if inspect.ismodule(x) and not _is_framework(x.__name__)]
    return found + [module[name] for module in modules for name in names if name in module]


def _is_framework(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("torch", "meshwright")


def _stacked(module: nn.Module, words: str) -> Experts | None:
    own = dict(module.named_parameters(recurse=False))
    if not own or isinstance(module, nn.Linear | nn.Embedding) or re.search("router|gating|conv", words):
        return None
    counts = [value for key, value in vars(module).items() if type(value) is int and _COUNT.fullmatch(key)]
    if not counts and re.search("expert|moe|mixture", words):
        counts = [len(x) for x in own.values() if x.ndim == 3]
    if not counts or (count := counts[0]) < 2:
        return None
    if names := [key for key, x in own.items() if x.ndim == 3 and len(x) == count]:
        # A router's weight may have the shape of the biases.
        names += [key for key, x in own.items() if x.ndim == 2 and len(x) == count and re.match(".*bias|b", key)]
    elif "expert" in words:
        names = [key for key, x in own.items() if x.ndim == 2 and len(x) > count and len(x) % count == 0]
    return Experts(module, count, names=tuple(names)) if names else None
