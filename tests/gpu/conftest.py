"""The files run in the order of their names, which puts first what matters most."""

from importlib.util import find_spec

import pytest
import torch

from meshwright.attention.masks import device_mask
from tests.attention.backends.cuda_mocks import MockGpu

collect_ignore = [] if find_spec("hypothesis") else ["test_operators.py"]


@pytest.fixture
def device(request, monkeypatch):
    if request.config.getoption("--mock-gpu"):
        MockGpu(monkeypatch)
        monkeypatch.setattr(device_mask, "HOST_DEVICES", ())
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Each result is shown at once, so that a run that is cut short still says what failed."""
    report = yield
    if terminal := item.config.pluginmanager.get_plugin("terminalreporter"):
        if report.failed or (report.when == "call" and report.passed):
            terminal.write(f"\n{report.outcome} {report.duration:5.1f} s  {item.name} ", flush=True)
        if report.failed:
            terminal.write(f"\n{report.longreprtext}\n", flush=True)
    return report
