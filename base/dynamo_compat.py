"""Holds every use of a private name of torch's compiler. Importing it takes seconds, so only compiling does."""

import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import fx
from torch._dynamo import config, eval_frame, exc, lookup_backend, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental import _config as shape_config

Function = Callable[..., Any]

CaptureErrors = exc.TorchDynamoException, exc.FailOnRecompileLimitHit
"""Under `fullgraph=True`, these say that a function cannot be one graph. Nothing of it has run by then."""

MOST_GRAPHS = 32


# Each changes settings for this thread, and returns the function that restores them. `patch` takes ten times as long.
set_capture_settings: Callable[[], Callable[[], None]] = cast(Any, config)._make_closure_patcher(
    specialize_float=True,  # A scale that changes would otherwise become a tensor that is read on the host.
    skip_nnmodule_hook_guards=False,  # A hook that is added later would otherwise be ignored.
    recompile_limit=MOST_GRAPHS,
)
# The compiler must not take two sizes for the same because they happen to be equal.
set_separate_sizes: Callable[[], Callable[[], None]] = cast(Any, shape_config)._make_closure_patcher(
    use_duck_shape=False
)


def _set_device_guard_for_good() -> None:
    """Have a thread that never ends make the stand-in for a missing GPU that fake tensors use.

    In torch 2.11 it is freed with the thread that made it, such as a rank of `simulate`, and its next use crashes.
    """

    def hold() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        is_set.set()
        threading.Event().wait()

    is_set = threading.Event()
    threading.Thread(target=hold, name="meshwright device guard", daemon=True).start()
    is_set.wait(10)


if torch.__version__ < "2.14" and not torch.accelerator.is_available():
    _set_device_guard_for_good()


def backend_for(options: Mapping[str, Any]) -> Function:
    """Return what `torch.compile` with these options would hand a graph to."""
    backend, mode, extra = options.get("backend", "inductor"), options.get("mode"), options.get("options")
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, extra, options.get("dynamic"))
    return torch._TorchCompileWrapper(lookup_backend(backend), mode, extra, options.get("dynamic"))


def is_backend_replaced() -> bool:
    """Return whether `torch.compiler.set_stance` has graphs go to another back end than the one that was asked for."""
    return eval_frame._stance.backend is not None or eval_frame._stance.stance == "aot_eager_then_compile"


def is_compiled_backward(node: Any) -> bool:
    """Return whether an autograd node is the one that stands for a whole compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


def describe(error: Exception) -> tuple[str, str]:
    """Return the line at which a capture has failed, or "" if that is not known, and the cause."""
    if isinstance(error, exc.FailOnRecompileLimitHit):
        return "", f"It needs more than {MOST_GRAPHS} graphs. TORCH_LOGS=recompiles says what changes."
    stack = getattr(error, "real_stack", None) or ()
    frames = [frame for frame in stack if not re.search(r"[/\\](meshwright|torch)[/\\]", frame.filename)] or stack
    first, *others = [line.strip() for line in str(getattr(error, "inner_exception", error)).splitlines()] or [""]
    lines = [first, *(line.removeprefix("Explanation: ") for line in others if line.startswith("Explanation: "))]
    cause = " ".join(line.rstrip(".") + "." for line in lines[:2])
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "", cause[:400]


def fake_like(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a fake tensor of the capture that is under way."""
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def takes_subclass_without_tensors() -> bool:
    """Return whether a tensor subclass may flatten to no inner tensors. On torch 2.11, `is_fake` then raises."""

    class Empty(torch.Tensor):
        def __tensor_flatten__(self) -> tuple[list[str], None]:
            return [], None

        __tensor_unflatten__ = __tensor_flatten__  # It only has to exist.

    try:
        return not is_fake(torch.empty(0, device="cpu").as_subclass(Empty))
    except AssertionError:
        return False


def hide_views(cls: type[torch.Tensor], is_active: Callable[[], bool]) -> None:
    """Make a class's tensors deny being views while `is_active`. Dynamo would rebuild them from their bases."""
    setattr(cls, "_is_view", lambda x: not is_active() and torch.Tensor._is_view(x))  # noqa: B010


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value")


def fakes_of(graph: fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """Return the fake inputs and outputs of a captured graph, as they are after it has run."""
    inputs = [fake_of(node) for node in graph.graph.nodes if node.op == "placeholder"]
    return inputs, [fake_of(node) for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]


def assigns_data(node: fx.Node) -> bool:
    """Return whether a node is what Dynamo makes of `x.data = y`, which differs between releases."""
    return node.target is torch.Tensor.set_ or "shallow_copy_data_" in str(node.target)


def higher_order_operators(graph: fx.GraphModule) -> set[str]:
    return {node.target.name() for node in graph.graph.nodes if isinstance(node.target, torch._ops.HigherOrderOperator)}


_have_read: WeakSet[TracingContext] = WeakSet()


def has_read_watched_class() -> bool:
    """Return whether the code that has just been captured has read, by any name, the class that `extend` watches."""
    return TracingContext.get() in _have_read


def extend(
    is_active: Callable[[], bool],
    functions: Mapping[object, Function],
    constant_classes: Collection[type],
    methods: Mapping[str, Function],
    refused: Collection[str],
    watched: type,
) -> None:
    """While `is_active`, let Dynamo trace substitutes for some functions and tensor methods.

    It makes objects of `constant_classes` at once, without tracing. It refuses the tensor attributes in `refused`, and
    `hasattr` of those and of the methods. Dynamo's public extensions would hold for every capture in the process, and
    know no methods but torch's.
    """

    def inline(tx: Any, function: Function, args: Sequence[Any], kwargs: Any) -> Any:
        return VariableTracker.build(tx, function).call_function(tx, list(args), kwargs)

    def real(value: Any) -> Any:
        if isinstance(value := value.realize(), variables.ListVariable | variables.TupleVariable):
            return list(map(real, value.items))
        if isinstance(value, variables.UserDefinedObjectVariable):
            if value.source:
                install_guard(value.make_guard(GuardBuilder.ID_MATCH))
            return value.value
        return value.as_python_constant()

    def construct(own: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.value not in constant_classes:
            return own(self, tx, args, kwargs)
        made = self.value(*map(real, args), **{name: real(value) for name, value in kwargs.items()})
        return variables.UserDefinedObjectVariable(made)

    def call(own: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        # torch 2.11 cannot itself hand an object, such as a layout, to a function whose result is a constant.
        is_ours = vars(self).get("is_constant") and self.fn.__module__.startswith("meshwright.")
        if is_ours and any(isinstance(x.realize(), variables.UserDefinedObjectVariable) for x in args):
            return variables.ConstantVariable.create(self.fn(*map(real, args)))
        substitute = next((new for old, new in functions.items() if old is (vars(self).get("fn") or self.value)), None)
        return inline(tx, substitute, args, kwargs) if substitute else own(self, tx, args, kwargs)

    def call_method(own: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        return (
            inline(tx, methods[name], [self, *args], kwargs) if name in methods else own(self, tx, name, args, kwargs)
        )

    def refusing(names: Collection[str]) -> Function:
        def look_up(own: Any, self: Any, tx: Any, name: str) -> Any:
            if name in names:
                raise exc.Unsupported(f"It asks for a tensor's `{name}`, which only the running program knows.")
            return own(self, tx, name)

        return look_up

    def build(own: Any, self: Any, value: Any) -> Any:
        if value is watched:
            _have_read.add(TracingContext.get())
        return own(self, value)

    def patch(cls: type, name: str, replacement: Function) -> None:
        own = getattr(cls, name)
        setattr(cls, name, lambda *a, **k: replacement(own, *a, **k) if is_active() else own(*a, **k))

    tensor = variables.TensorVariable
    patch(variables.UserFunctionVariable, "call_function", call)
    patch(variables.SkipFunctionVariable, "call_function", call)
    patch(variables.UserDefinedClassVariable, "call_function", construct)
    patch(VariableBuilder, "__call__", build)
    patch(tensor, "call_method", call_method)
    patch(tensor, "call_obj_hasattr", refusing({*methods, *refused}))
    patch(tensor, "tp_getattro_impl" if hasattr(tensor, "tp_getattro_impl") else "var_getattr", refusing(refused))
