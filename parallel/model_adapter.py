"""`ModelAdapter`: all that this package may ask about the conventions of the library that a model was written for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import nn

from meshwright.parallel.forward_wrapper import Args, Kwargs, Method
from meshwright.parallel.strategy import Strategy


class ModelAdapter(Protocol):
    """An integration implements it. Only `prepare` changes the model, and no method communicates."""

    def main_input_names(self, model: nn.Module) -> Sequence[str]:
        """Return the keyword arguments that may hold the main input, whatever their place in the signature."""

    def tensor_parallel_hints(self, model: nn.Module) -> Mapping[str, str]:
        """Return the model's own tensor-parallel plan: words such as "colwise" and "rowwise", by pattern of names."""

    def is_transposed_linear(self, module: nn.Module) -> bool:
        """Return whether a module is a linear layer whose `weight` has the shape (in, out)."""

    def is_fused_experts(self, module: nn.Module) -> bool:
        """Return whether a module holds all experts of a layer in stacked parameters.

        Such a module has `num_experts`, which is the first size of each of its parameters. It is called with tokens,
        their choices of experts and the choices' weights, and returns the weighted sums of the experts' outputs.
        """

    def float32_patterns(self, module: nn.Module) -> Sequence[str]:
        """Return the parts of names that mark which parameters below a module must not be computed in 16 bits."""

    def can_recompute(self, model: nn.Module) -> bool:
        """Return whether the model has activation checkpointing of its own, which `prepare` can switch on."""

    def call_compiled(self, unit: nn.Module, compiled: Method, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        """Call a unit's forward, as `compiled(forward, args, kwargs)` unless a part must stay outside the graph.

        If it changes the arguments for that, it passes a fourth one: the function to call if the capture fails.
        """

    def init_function(self, module: nn.Module) -> Callable[[nn.Module], Any] | None:
        """Return the function with which a module initializes each module below it, if it has one."""

    def check(self, model: nn.Module, strategy: Strategy) -> None:
        """Raise if the model cannot run under the strategy. It is called before anything is changed."""

    def prepare(self, model: nn.Module, strategy: Strategy) -> None:
        """Make the library's own changes to a model whose parameters have just been sharded."""
