import time

import pytest

from tests.hosts.network import PATIENCE


@pytest.mark.slow
def test_hosts_that_cannot_connect_end_at_the_timeout_and_name_the_setting(network, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import meshwright as mw\nmw.ones(4, mw.Layout(mw.Mesh({'x': 4}), 'x')).full()\n"
    )
    nodes, ends = network.torchrun(script, timeout=15, interface="lo"), {}
    deadline = time.monotonic() + PATIENCE
    while len(ends) < 2 and time.monotonic() < deadline:
        ends = {node.agent: time.monotonic() for node in nodes if node.agent.poll() is not None} | ends
        time.sleep(0.1)
    assert len(ends) == 2
    assert max(ends.values()) - min(ends.values()) < 2 * 15
    for node in nodes:
        assert "set GLOO_SOCKET_IFNAME" in node.stderr.read_text()
