"""Send a model's weights from 4 training ranks to 2 serving ranks, as reinforcement learning does after each step.

    python examples/weight_sync.py
    torchrun --nproc-per-node 6 examples/weight_sync.py

The trainers hold rows, as fully sharded parameters do. The servers want tensor-parallel shards, and fused weights
cut by sections. No rank ever builds a whole weight matrix: each region goes straight from its holder to its user.
"""

import torch

import meshwright as mw

TRAINERS = mw.Mesh({"fsdp": 4})
SERVERS = mw.Mesh({"tp": 2}, ranks=[4, 5])

VOCAB, WIDTH, KV, HIDDEN, LAYERS = 4001, 256, 64, 704, 4
LAYER = {
    "qkv": ((WIDTH + 2 * KV, WIDTH), f"sections(tp)[{WIDTH}, {KV}, {KV}], _"),
    "out": ((WIDTH, WIDTH), "_, tp"),
    "gate_up": ((2 * HIDDEN, WIDTH), f"sections(tp)[{HIDDEN}, {HIDDEN}], _"),
    "down": ((WIDTH, HIDDEN), "_, tp"),
}
WEIGHTS = {"embedding": ((VOCAB, WIDTH), "tp, _")}
WEIGHTS |= {f"layers.{layer}.{name}": entry for layer in range(LAYERS) for name, entry in LAYER.items()}


def local_shard(name, layout):
    """Return this rank's shard of a made-up weight. Values follow from positions, so servers can check them."""
    region = layout.region(WEIGHTS[name][0], mw.rank())
    if region is None:
        return torch.empty(0)
    rows, columns = (torch.tensor([i for part in span for i in part]) for span in region)
    return (rows[:, None] * 1000 + columns + list(WEIGHTS).index(name)).float()


def sync():
    training = mw.Layout(TRAINERS, "fsdp")
    serving = {name: mw.Layout(SERVERS, notation) for name, (_, notation) in WEIGHTS.items()}
    # A server holds nothing of these, but knows their shapes and layouts, and so what will arrive.
    weights = {
        name: mw.from_local(local_shard(name, training), training, shape) for name, (shape, _) in WEIGHTS.items()
    }

    handle = mw.reshard_all(weights, serving, async_op=True)
    # Ranks may do other work here, if it leaves the weights as they are.
    served = handle.wait()

    if mw.rank() in SERVERS:
        assert all(torch.equal(served[name].to_local(), local_shard(name, serving[name])) for name in WEIGHTS)
        traffic, whole = mw.counters(), sum(weight.nbytes for weight in weights.values())
        print(
            f"rank {mw.rank()} has its part of all {len(served)} weights: {traffic.bytes_received:,} of {whole:,} "
            f"bytes, in {traffic.messages_received} messages\n",
            end="",
        )


if __name__ == "__main__":
    if mw.world_size() > 1:
        sync()
    else:
        mw.launch(sync, 6)
