"""A step's peak on the device with and without offloading.

It runs on the accelerator that the tests have written in Python, whose bytes are exact and whose times mean nothing.
"""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import meshwright as mw
from tests.accelerator import device

BOTH = ("parameters", "activations")


def peak(rows, tokens, **options):
    """Return the most bytes on the device during the second step of AdamW, on a mesh of one rank."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = Qwen3Config(vocab_size=256, num_hidden_layers=12, head_dim=32, use_cache=False, **sizes)
    start, ids = device.memory.live, torch.randint(256, (rows, tokens)).to(device.DEVICE)
    model = mw.parallelize(Qwen3ForCausalLM(config), mw.Mesh({"fsdp": 1}), **options).to(device.DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(2):
        device.memory.peak = device.memory.live
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    kept.append(model)  # Otherwise it might be collected during the next measurement.
    kept.append(optimizer)
    return device.memory.peak - start


kept = []

if __name__ == "__main__":
    device.install()
    print("The peak on the device of a 12-layer Qwen3 (width 128, MLP 512), over that without options")
    for shape, cases in {
        (1, 32): [{"offload": "parameters"}, {"offload": BOTH}],
        (4, 512): [{"offload": "activations"}, {"recompute": True}, {"recompute": True, "offload": BOTH}],
    }.items():
        plain = peak(*shape)
        print(f"{shape[0]} x {shape[1]} tokens: {plain / 1e6:.1f} MB")
        for options in cases:
            print(f"  {options}: {peak(*shape, **options) / plain:.3f}")
