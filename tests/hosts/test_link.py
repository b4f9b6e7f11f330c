"""What crosses between two hosts of two ranks, by the kernel's counters and against counts by hand."""

import json
from pathlib import Path

import pytest

from tests.hosts.link_bytes import ELEMENTS, LLAMA

pytestmark = pytest.mark.slow

OVERHEAD = 1.08
"""Headers are 66 bytes to 1,448 of data, and as much again for every second packet's acknowledgement: 6.8% at most.
The rest is for the step's small messages: keys and values of 30 tokens, the norms' weights, the loss."""


def bytes_of_a_step():
    """Each block is gathered for forward and for backward, the other weights once, and all gradients are reduced."""
    width, hidden = LLAMA["hidden_size"], LLAMA["intermediate_size"]
    blocks = LLAMA["num_hidden_layers"] * (4 * width * width + 3 * width * hidden)
    embedding_and_head = 2 * LLAMA["vocab_size"] * width
    return 4 * (3 * blocks + 2 * embedding_and_head)


def test_a_plan_for_the_detected_hosts_crosses_the_link_half_as_much_as_a_flat_one(network):
    first, _ = [node.result() for node in network.torchrun(Path(__file__).with_name("link_bytes.py"))]
    counted = json.loads(first)
    print(counted)
    # To gather N bytes, each host needs the other's half: N in all. To reduce them, each host needs the other's sum of
    # its own half: N again. A flat plan brings a half over for each of the two ranks, or from each: 2 N.
    least = {"all_gather": 4 * ELEMENTS, "reduce_scatter": 4 * ELEMENTS, "training_step": bytes_of_a_step()}
    for work, size in least.items():
        assert size <= counted["detected"][work] <= size * OVERHEAD, work
        assert 2 * size <= counted["flat"][work] <= 2 * size * OVERHEAD, work
