"""Lets peft's layers compute with the shards of `fully_shard` as soon as they are made.

A model's own methods may combine a shard with a plain tensor, which gathers the shard. But new modules are adopted only
at the model's next call, and by then peft has initialized its adapters, and may have merged them too.
"""

from functools import cache

from torch import nn

from meshwright.integrations.peft import layers
from meshwright.parallel.forward_wrapper import wrap_method
from meshwright.parallel.fsdp.shard_use import InsideModel
from meshwright.parallel.method_call import MethodCall
from meshwright.parallel.split_input import argument_names
from meshwright.tensor.dist_tensor import DistTensor


@cache
def watch_new_layers() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_assignment)


def _on_assignment(layer: nn.Module, attribute: str, base: nn.Module | None) -> None:
    if attribute != "base_layer" or base is None or not layers.is_tuner_layer(layer):
        return
    shard = next((x for x in base.parameters() if isinstance(x, DistTensor) and x._spec.own_batches), None)
    for method in ("update_layer", "merge", "unmerge"):
        if shard is not None and hasattr(layer, method) and method not in vars(layer):
            call = MethodCall(
                name=f"{type(layer).__name__}.{method}",
                argument_names=argument_names(getattr(layer, method)),
                around=InsideModel(shard.layout.mesh, None, in_forward=False),
                reads_parameters=True,
                has_unit=False,
                needed_dtype=None,
            )
            wrap_method(layer, method, call)
