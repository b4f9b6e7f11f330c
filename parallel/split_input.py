"""What happens where a model under `parallelize` is entered: ranks compare their arguments, and split the batch."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.errors import LayoutError
from meshwright.parallel.containers import substituted, tensor_paths
from meshwright.parallel.data import plain, with_split_sequence
from meshwright.parallel.first_rank import take_first_ranks_seed
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, refuse_function_transform
from meshwright.parallel.input_check import KEY, require_same_arguments
from meshwright.placement.layout import Layout
from meshwright.tensor.convert import distribute
from meshwright.tensor.dist_tensor import DistTensor, write_count
from meshwright.tensor.redistribute import reshard


@dataclass(eq=False)
class ModelInputs:
    """The state that all the `SplitInput` wrappers of one model share."""

    layout: Layout
    is_entered: bool = False
    is_generating: bool = False
    _compared: set[bool] = field(default_factory=set)
    """The values that `torch.is_grad_enabled()` has had in the calls so far."""
    _outer: dict[str, Any] = field(default_factory=dict)
    """The arguments of the methods that are running, such as a `training_step`, by what an error calls them."""

    @contextmanager
    def inside(self, name: str, names: Sequence[str], args: Args, kwargs: Kwargs) -> Iterator[None]:
        """Enclose a method whose arguments are compared only if it goes on to call the model."""
        outer, self._outer = self._outer, self._outer | _by_name(name, names, args, kwargs)
        try:
            yield
        finally:
            self._outer = outer

    def compare(self, name: str, names: Sequence[str], args: Args, kwargs: Kwargs, *, may_wait: bool = False) -> None:
        """Raise if the ranks' arguments differ. A first call reads an accelerator's tensors, for a better error."""
        if self.layout.mesh.size > 1:
            may_wait |= torch.is_grad_enabled() not in self._compared
            arguments, outer = _by_name(name, names, args, kwargs), self._outer
            if outer and _has_dist_tensor(arguments) and not _has_dist_tensor(outer):
                # The method has been given each rank's own share, and has joined the shares.
                outer = {key: value for key, value in outer.items() if isinstance(value, int | float | str)}
            arguments |= outer
            with torch_compat.hidden_from_checkpoints():
                require_same_arguments(name, arguments, self.layout.mesh.ranks, may_wait=may_wait)
            self._compared.add(torch.is_grad_enabled())

    def generate(self, model: nn.Module, generate: Method, args: Args, kwargs: Kwargs) -> Any:
        """Run `generate` with plain logits and the first rank's random state, so all ranks pick the same tokens."""
        args, kwargs = plain((args, kwargs))
        self.compare(f"{type(model).__name__}.generate", argument_names(generate), args, kwargs, may_wait=True)
        own_seeds = take_first_ranks_seed(self.layout.mesh, {x.device for x in model.parameters()})
        before, self.is_generating = self.is_generating, True
        try:
            return generate(*args, **kwargs)
        finally:
            self.is_generating = before
            for generator, state in own_seeds:
                generator.set_rng_state(state)


@dataclass(eq=False)
class SplitInput:
    """A wrapper of a method that distributes its main input, unless the call comes from inside the model.

    Operators carry that layout through the rest. The other inputs stay plain, so shifting labels or building positions
    needs no messages.
    """

    inputs: ModelInputs
    name: str
    argument_names: Sequence[str]
    main_names: Sequence[str]
    """These keyword arguments are searched for the main input before the others."""
    is_root: bool
    """Whether it wraps the model's own forward, which must be given a batch."""
    _was_entered_here: bool = False
    """A recomputation must do what the forward did, although by then no call is around it."""

    def __call__(self, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        inputs = self.inputs
        if not (recomputing := torch_compat.in_backward()):
            self._was_entered_here = not inputs.is_entered
        if inputs.is_entered:
            return forward(*args, **kwargs)
        refuse_function_transform(self.name)
        if not recomputing:
            inputs.compare(self.name, self.argument_names, args, kwargs)
        inputs.is_entered = True
        try:
            output = self._run_split(forward, args, kwargs) if self._was_entered_here else forward(*args, **kwargs)
        finally:
            inputs.is_entered = False
        if inputs.is_generating and isinstance(getattr(output, "logits", None), DistTensor):
            output.logits = output.logits.full()
        return output

    def _run_split(self, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        names = (*self.main_names, *self.argument_names, *kwargs)
        inputs = (args, {name: kwargs[name] for name in names if name in kwargs})
        path, main = next(((path, x) for path, x in tensor_paths(inputs) if x.ndim), ((), None))
        if not self.is_root and (main is None or main.ndim < 2):
            return forward(*args, **kwargs)
        if main is None:
            raise LayoutError(
                "parallelize finds no tensor to split among the model's arguments. "
                "Pass the batch as a tensor, or inside a dict, list, tuple or dataclass."
            )
        split = self._split(main)
        writes = write_count(split)
        with substituted(inputs, path, split) as (args, kwargs):
            output = forward(*args, **kwargs)
        if write_count(split) != writes and split._aliases is not getattr(main, "_aliases", None):
            main.copy_(split)
        return output

    def _split(self, main: Tensor) -> DistTensor:
        """Distribute a plain input. A DistTensor keeps its layout, except that "cp" splits its sequence."""
        layout = self.inputs.layout
        if isinstance(main, DistTensor):
            same_mesh = main.layout.mesh == layout.mesh
            layout = with_split_sequence(main.layout, max(main.ndim, 2)) if same_mesh else main.layout
        if main.ndim < 2 and any(dim for dim, _ in layout.dims):
            raise LayoutError(f"cp splits dim 1 of the main input, but that has shape {tuple(main.shape)}.")
        return reshard(main, layout) if isinstance(main, DistTensor) else distribute(main, layout)


@dataclass(eq=False)
class CompareInputs:
    """A wrapper of a module without parameters, such as a loss. It may be used on a rank's own plain tensors."""

    inputs: ModelInputs
    name: str
    argument_names: Sequence[str]

    def __call__(self, forward: Method, args: Args, kwargs: Kwargs) -> Any:
        if not (self.inputs.is_entered or torch_compat.in_backward()) and _has_dist_tensor((args, kwargs)):
            self.inputs.compare(self.name, self.argument_names, args, kwargs)
        return forward(*args, **kwargs)


def _by_name(method: str, names: Sequence[str], args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Return a call's arguments by the words for them in an error."""
    arguments = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)} | kwargs
    return {f"the batch, in the argument {name}{KEY} of {method}": value for name, value in arguments.items()}


def _has_dist_tensor(value: Any) -> bool:
    return any(isinstance(x, DistTensor) for _, x in tensor_paths(value))


def argument_names(method: Method) -> Sequence[str]:
    """Return the names of a method's arguments, without `*args` and `**kwargs`."""
    try:
        found = inspect.signature(method).parameters.values()
    except ValueError:  # A function of C has none.
        return []
    return [x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
