"""Ways to call a wrapped model other than one forward and one backward on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from meshwright.base.errors import LayoutError, UnsupportedError
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.parallel.fsdp.prefetch import Prefetcher
from meshwright.parallel.fsdp.unit import units_of


@contextmanager
def defer_reduction(model: nn.Module) -> Iterator[None]:
    """Let each rank add up whole gradients, in float32, and reduce them once, when the block ends.

    Put all the micro-batches of a step inside. Until the end, `.grad` does not change. An error drops the sums.
    """
    prefetchers = [prefetcher for prefetcher in _prefetchers("defer_reduction", model) if prefetcher.deferred is None]
    sums: list[dict[Any, Any]] = [{} for _ in prefetchers]
    try:
        for prefetcher, own in zip(prefetchers, sums, strict=True):
            prefetcher.deferred = own
        yield
    finally:
        for prefetcher in prefetchers:
            prefetcher.deferred = None
    for prefetcher, own in zip(prefetchers, sums, strict=True):
        prefetcher.reduce_deferred(own)


@contextmanager
def uneven_calls(model: nn.Module) -> Iterator[None]:
    """Under `fully_shard`, let ranks make different numbers of forward calls, as in evaluation or decoding.

    A rank that has finished goes on sending its shards, until all have. There can be no backward meanwhile.
    """
    prefetcher, *others = _prefetchers("uneven_calls", model)
    if others or not prefetcher.own_batches:
        raise UnsupportedError("uneven_calls needs a model that fully_shard has wrapped as a whole, on one mesh.")
    if not (outer := prefetcher.uneven):
        prefetcher.start_uneven()
    try:
        yield
    finally:
        prefetcher.uneven = outer
    if not outer:
        prefetcher.join()


@dataclass(eq=False)
class UnevenGenerate(ForwardWrapper):
    """Stands in for `generate`, where one rank's sequences may end before another's."""

    model: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with uneven_calls(self.model):
            return self.inner(*args, **kwargs)


def _prefetchers(function: str, model: nn.Module) -> list[Prefetcher]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if not (found := list(dict.fromkeys(unit.prefetcher for module in modules for unit in units_of(module)))):
        raise LayoutError(f"{function} takes a model that fully_shard or parallelize has wrapped.")
    return found
