"""Two hosts on this machine: network namespaces with one link between them, and no way out."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

INTERFACE = "link0"
ADDRESSES = ("192.0.2.1", "192.0.2.2")
PATIENCE = 400
"""Seconds for what has no deadline of its own. Most of them go to importing torch."""

# It runs when its input closes, so also if the tests are killed. torchrun gives each rank a session of its own, so the
# namespace is what tells which processes are ours.
CLEAN_UP = """
read -r _
for name; do
    while pids=$(ip netns pids "$name") && [ -n "$pids" ]; do kill -KILL $pids; sleep 0.1; done
    ip netns delete "$name"
done
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True, timeout=60).stdout


@dataclass
class Node:
    """A torchrun agent and what its ranks have printed."""

    agent: subprocess.Popen
    stdout: Path
    stderr: Path

    def result(self):
        assert self.agent.wait(PATIENCE) == 0, self.stderr.read_text()
        assert "FallbackWarning" not in self.stderr.read_text()
        return self.stdout.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.agent.poll() is None and time.monotonic() < deadline, self.stderr.read_text()
            time.sleep(0.05)


class Network:
    def __init__(self, folder):
        token = secrets.token_hex(6)
        self.folder, self.names, self.nodes = folder, [f"meshwright-{token}-{host}" for host in (0, 1)], []

    def torchrun(self, *arguments, hosts=(0, 1), timeout=PATIENCE, interface=INTERFACE):
        """Start a node of two ranks on each of `hosts`."""
        variables = {"GLOO_SOCKET_IFNAME": interface, "MESHWRIGHT_TIMEOUT": str(timeout), "CUDA_VISIBLE_DEVICES": ""}
        for number, host in enumerate(hosts):
            command = ["ip", "netns", "exec", self.names[host], sys.executable, "-m", "torch.distributed.run"]
            command += [f"--nnodes={len(hosts)}", f"--node-rank={number}", "--nproc-per-node=2"]
            command += [f"--master-addr={ADDRESSES[hosts[0]]}", "--master-port=29500", *map(str, arguments)]
            logs = [self.folder / f"node-{len(self.nodes)}.{stream}" for stream in ("out", "err")]
            with logs[0].open("w") as stdout, logs[1].open("w") as stderr:
                agent = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=os.environ | variables)
            self.nodes.append(Node(agent, *logs))
        return self.nodes[-len(hosts) :]

    def processes(self, host):
        return [int(pid) for pid in ip("netns", "pids", self.names[host]).split()]

    def kill(self, host):
        """As an out-of-memory killer would: the host's kernel lives on, and closes the connections."""
        for pid in self.processes(host):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def cut(self):
        """As a power cut would: packets vanish, and no connection is told."""
        ip("-n", self.names[1], "link", "set", INTERFACE, "down")

    def connect(self):
        near, far = self.names
        try:
            ip("netns", "add", near)
            ip("netns", "add", far)
            ip("-n", near, "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", far)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces with a veth pair are not permitted here: {error.stderr.strip()}")
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", INTERFACE)
            ip("-n", name, "link", "set", INTERFACE, "up")
            ip("-n", name, "link", "set", "lo", "up")


@contextmanager
def two_hosts(folder):
    if not shutil.which("ip"):
        pytest.skip("the `ip` command of iproute2 is not installed")
    network = Network(folder)
    command = ["sh", "-c", CLEAN_UP, "clean-up", *network.names]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True):
        try:
            network.connect()
            yield network
        finally:
            # An agent that has only just been started is not in its namespace yet.
            for node in network.nodes:
                node.agent.kill()
                node.agent.wait()
