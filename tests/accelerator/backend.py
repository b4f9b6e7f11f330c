"""A back end for the Python accelerator that keeps NCCL's rules and carries its data over gloo.

It is registered as Ascend's HCCL is, and ranks of `mw.launch` get it by being handed `Installed()` as an argument.
"""

import os
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.accelerator import device
from tests.accelerator.device import DEVICE

NAME = "pyccl"

made = []
"""The groups that this process has made."""

stuck = threading.Event()
"""While it is set, the device gets past no wait."""


class Work:
    def __init__(self, works):
        self.works = works

    def wait(self, *timeout):
        assert not timeout, "with a timeout, NCCL's wait blocks the host"
        for work in () if stuck.is_set() else self.works:
            work.wait()


def host(x):
    assert x.device.type == DEVICE and x.is_contiguous()
    return device._as_host(x)


class Backend:
    def __init__(self, options):
        self.gloo = dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)
        self.ranks, self.rank, self.label = options.global_ranks_in_group, self.gloo.rank, options.group_id
        self.connected, self.batch, self.calls, self.ending = False, None, [], None
        made.append(self)

    def eager_connect_single_device(self, device):
        self.connected = True

    def _call(self, name, *args):
        assert self.connected, "a first call that leaves out members is undefined"
        self.calls.append(name)
        return Work([getattr(self.gloo, name)(*args)])

    def _allgather_base(self, output, given, options):
        return self._call("_allgather_base", host(output), host(given), options)

    def _reduce_scatter_base(self, output, given, options):
        return self._call("_reduce_scatter_base", host(output), host(given), options)

    def allreduce(self, tensors, options):
        return self._call("allreduce", list(map(host, tensors)), options)

    def alltoall_base(self, output, given, *rest):
        return self._call("alltoall_base", host(output), host(given), *rest)

    def _start_coalescing(self):
        self.batch = []

    def send(self, tensors, peer, tag):
        self.batch += self._call("send", list(map(host, tensors)), peer, 0).works

    def recv(self, tensors, peer, tag):
        self.batch += self._call("recv", list(map(host, tensors)), peer, 0).works

    def _end_coalescing(self):
        works, self.batch = self.batch, None
        return Work(works)

    def abort(self):
        self.ending = "aborted"
        stuck.clear()

    def shutdown(self):
        self.ending = "shut down"


def _create(options, _):
    """torch takes only a back end of its own for the default group, on which the library must not send."""
    if options.group_id.startswith("meshwright"):
        return Backend(options)
    return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)


def install(devices):
    """Give this process `devices` accelerators, each with a generator of its own."""
    device.install()
    module, current = torch.get_device_module(DEVICE), SimpleNamespace(index=0)
    generators = [torch.Generator() for _ in range(devices)]
    module.device_count, module.current_device = lambda: devices, lambda: current.index
    module.set_device = lambda chosen: setattr(current, "index", chosen.index)
    module.get_device_properties = lambda chosen: SimpleNamespace(uuid=f"uuid-{chosen.index}")

    def generator(which):
        return generators[current.index if which is None else getattr(which, "index", which)]

    module.get_rng_state = lambda which=None: generator(which).get_state()
    module.set_rng_state = lambda state, which=None: generator(which).set_state(state)
    module.generators, module.empty_cache = generators, lambda: None
    device._Event.query = lambda _: not stuck.is_set()
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=[DEVICE])
    dist.Backend.default_device_backend_map[DEVICE] = NAME
    os.environ.pop("MESHWRIGHT_COLLECTIVES", None)


class Installed:
    """Unpickling it installs the accelerator, which a rank of `launch` does before it starts its process group."""

    def __init__(self, devices):
        self.devices = devices

    def __reduce__(self):
        return install, (self.devices,)
