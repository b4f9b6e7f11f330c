"""examples/finetune.py on two hosts of two ranks: to its end, and when a host or the link is lost."""

import re
import time

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.test_torchrun import EXAMPLE, trained_in_one_process

pytestmark = pytest.mark.slow

TIMEOUT = 30
WINDING_UP = 25
"""Seconds after a wait has failed, for the ranks to report that and exit, and for torchrun to notice.
It is less than TIMEOUT, so a rank that waited twice would be late."""


@pytest.fixture
def example(tiny_model_folder, tmp_path):
    return [EXAMPLE, "--model", tiny_model_folder, "--seq-len=15", "--lr=0.01", "--checkpoint", tmp_path / "run"]


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)\n", output)}


def assert_as_in_one_process(losses, folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    expected, _ = trained_in_one_process(model, tokenizer, max(losses))
    assert losses == pytest.approx({step: expected[step - 1] for step in losses}, rel=1e-5)


def start_an_endless_run(network, example, checkpoint):
    """Return once it has a checkpoint and has gone on from there."""
    nodes = network.torchrun(*example, "--steps=1000000", "--save-every=3", timeout=TIMEOUT)
    nodes[0].wait_until(lambda: (checkpoint / "meshwright.json").exists() and "step 4:" in nodes[0].stdout.read_text())
    return nodes


def assert_ends_by_itself(network, host, node, deadline):
    assert node.agent.wait(deadline - time.monotonic()) != 0
    assert network.processes(host) == []
    # A save that is under way reports the loss as its own failure.
    assert re.search("CommunicationError|CheckpointError", node.stderr.read_text())


@pytest.mark.long
def test_two_nodes_give_one_processs_losses(network, example, tiny_model_folder):
    losses = losses_in("".join(node.result() for node in network.torchrun(*example)))
    assert list(losses) == [1, 2, 3]
    assert_as_in_one_process(losses, tiny_model_folder)


@pytest.mark.parametrize(
    "lost", [0, pytest.param(1, marks=pytest.mark.long)], ids=["the node with torchrun's store", "the other node"]
)
def test_a_killed_node_ends_the_job_and_the_survivor_resumes_it(lost, network, example, tiny_model_folder, tmp_path):
    nodes, survivor = start_an_endless_run(network, example, tmp_path / "run"), 1 - lost
    network.kill(lost)
    assert_ends_by_itself(network, survivor, nodes[survivor], time.monotonic() + TIMEOUT)
    before = losses_in(nodes[0].stdout.read_text())

    (node,) = network.torchrun(*example, "--resume", f"--steps={max(before) + 3}", hosts=[survivor])
    after = losses_in(node.result())
    assert min(after) - 1 in range(3, max(before) + 1, 3)
    assert list(after) == list(range(min(after), max(before) + 4))
    assert_as_in_one_process(before, tiny_model_folder)
    assert_as_in_one_process(after, tiny_model_folder)


def test_a_silent_link_ends_both_nodes_at_the_timeout(network, example, tmp_path):
    nodes = start_an_endless_run(network, example, tmp_path / "run")
    network.cut()
    deadline = time.monotonic() + TIMEOUT + WINDING_UP
    for host, node in enumerate(nodes):
        assert_ends_by_itself(network, host, node, deadline)
