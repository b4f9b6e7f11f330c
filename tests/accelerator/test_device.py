"""The Python accelerator notices what the other tests here rely on it to notice."""

import copy
import inspect

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.comm.host_copy import to_device
from tests.accelerator.device import DEVICE, watch

WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 1),
    "mask": lambda x: x[x > 1],
    "put by mask": lambda x: x.index_put_((x > 1,), x[:1].clone()),
    "masked_select": lambda x: x.masked_select(x > 1),
    "masked_fill by a tensor": lambda x: x.masked_fill(x > 1, x[0]),
    "unique": lambda x: x.unique(),
    "unique_consecutive": lambda x: x.unique_consecutive(),
    "bincount": lambda x: x.bincount(),
    "histc": lambda x: x.float().histc(4),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: torch.ones(2).to(DEVICE),
    "copy_ in": lambda x: x.copy_(torch.ones(4)),
    "copy_ out": lambda x: torch.ones(4).copy_(x),
    "non-blocking from pageable memory": lambda x: torch.ones(2).to(DEVICE, non_blocking=True),
    "non-blocking to pageable memory": lambda x: torch.ones(4).copy_(x, non_blocking=True),
    "blocking from pinned memory": lambda x: torch.ones(2).pin_memory().to(DEVICE),
    "tensor": lambda x: torch.tensor([1, 2], device=DEVICE),
    "new_tensor": lambda x: x.new_tensor(1),
    "CPU index": lambda x: x[torch.tensor([0, 2])],
    "list index": lambda x: x[[0, 2]],
    "put by CPU index": lambda x: x.index_put_((torch.tensor([0]),), x[1].clone()),
    "slice by a tensor": lambda x: x[: x[1]],
    "synchronize": lambda x: torch.accelerator.synchronize(),
    "module's synchronize": lambda x: torch.get_device_module(DEVICE).synchronize(),
    "event": lambda x: torch.Event(DEVICE).synchronize(),
    "module's event": lambda x: torch.get_device_module(DEVICE).Event().synchronize(),
    "stream": lambda x: torch.get_device_module(DEVICE).current_stream().synchronize(),
}
NO_WAITS = {
    "arithmetic": lambda x: ((x + 1) * torch.tensor(2.0)).sum() > (x & 1) % 2,
    "factories": lambda x: torch.arange(4, device=DEVICE) + torch.full((4,), 2, device=DEVICE),
    "device index": lambda x: x[x],
    "masked_fill": lambda x: x.masked_fill(x > 1, 0),
    "sized repeat_interleave": lambda x: x.repeat_interleave(x, output_size=6),
    "non-blocking to the host": lambda x: x.to("cpu", non_blocking=True).tolist(),
    "non-blocking to pinned memory": lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True),
    "to_device": lambda x: to_device(torch.ones(1).expand(3), DEVICE),
    "assertion": lambda x: torch._assert_async((x >= 0).all()),
}


def waits_of(name):
    return log_of((WAITS | NO_WAITS)[name]).waits


def log_of(fn):
    x = torch.arange(4, device=DEVICE)
    with watch() as log:
        fn(x)
    return log


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_logged_with_its_line(on_device, name):
    line = f"tests/accelerator/test_device.py:{inspect.getsourcelines(WAITS[name])[1]}"
    assert [(wait.line, wait.in_library) for wait in on_device(waits_of, name)] == [(line, False)]


@pytest.mark.parametrize("name", NO_WAITS)
def test_queued_work_is_no_wait(on_device, name):
    assert on_device(waits_of, name) == []


def read(x):
    return mw.distribute(x, mw.Layout(mw.Mesh({"dp": 1}), "dp")).sum().item()


def test_a_wait_inside_the_library_names_its_caller_too(on_device):
    wait = on_device(mw.simulate, lambda: log_of(read), 1)[0].waits[-1]
    assert wait.in_library and wait.caller.startswith("tests/accelerator/test_device.py:")


def test_launches_are_counted(on_device):
    log = on_device(log_of, lambda x: torch._foreach_mul_([(x + 1).view(2, 2).t(), x + x, torch.empty_like(x)], 2))
    assert log.launches == {"add": 2, "_foreach_mul_": 1}


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.ones(4)[x],
        lambda x: torch.tensor(1).add_(x[0]),
    ],
)
def test_devices_do_not_mix(on_device, mix):
    with pytest.raises(RuntimeError, match="same device"):
        on_device(log_of, mix)


def test_it_can_be_the_default_device(on_device):
    def made():
        with torch.device(DEVICE):
            return {x.device.type for x in (torch.empty(1), torch.zeros(1), torch.tensor(1), torch.arange(2))}

    assert on_device(made) == {DEVICE}


def test_values_and_gradients_are_the_cpus(on_device):
    def gradients(model, x, device):
        model = copy.deepcopy(model.to(device))
        model(x.to(device)).square().sum().backward()
        return [p.grad.cpu() for p in model.parameters()]

    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    x = torch.randn(3, 2, 5)
    assert_close(on_device(gradients, model, x, DEVICE), gradients(model, x, "cpu"), rtol=0, atol=0)


def test_to_device_copies_from_pinned_memory_of_its_own(on_device):
    """The caller's pinned tensor could be overwritten before a queued copy has read it."""

    def copy_pinned():
        sources = []

        class Sources(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                sources.extend(args[:1] * (func is torch.Tensor.to))
                return func(*args, **kwargs or {})

        host = torch.arange(3).pin_memory()
        with Sources():
            result = to_device(host, DEVICE)
        return result.device.type, result.tolist(), [(x.is_pinned(), x is host) for x in sources]

    assert on_device(copy_pinned) == (DEVICE, [0, 1, 2], [(True, False)])
