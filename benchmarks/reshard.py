"""Reshard against DTensor: every pair of layouts of a matrix on a 2x2 mesh that needs messages."""

import logging
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch
from torch.distributed import tensor as dtensor

import meshwright as mw
from benchmarks.timing import race

PLACEMENTS = {
    "R": (mw.Replicate(), dtensor.Replicate()),
    "S0": (mw.Shard(0), dtensor.Shard(0)),
    "S1": (mw.Shard(1), dtensor.Shard(1)),
    "P": (mw.Partial(), dtensor.Partial()),
}
SETTLED = list(product(["R", "S0", "S1"], repeat=2))
FROM_PARTIAL = [names for names in product(PLACEMENTS, repeat=2) if "P" in names]
CASES = [
    ("16 MiB, Shard and Replicate", 2048, SETTLED, 7),
    ("16 MiB, from Partial", 2048, FROM_PARTIAL, 5),
    ("4 KiB, Shard and Replicate", 32, SETTLED, 31),
    ("4 KiB, from Partial", 32, FROM_PARTIAL, 31),
]


def measure():
    logging.getLogger("torch.distributed").setLevel(logging.ERROR)
    mesh, device_mesh = mw.Mesh({"x": 2, "y": 2}), dtensor.init_device_mesh("cpu", (2, 2))

    def both(names):
        ours, theirs = zip(*(PLACEMENTS[name] for name in names), strict=True)
        return mw.Layout(mesh, ours), theirs

    results = []
    for _, side, sources, repeats in CASES:
        whole, ratios = torch.randn(side, side), {}
        for src, dst in product(sources, SETTLED):
            (our_src, their_src), (our_dst, their_dst) = both(src), both(dst)
            if not any(mw.plan_reshard(whole.shape, our_src, our_dst).bytes_received.values()):
                continue
            x = mw.distribute(whole, our_src)
            peer = dtensor.DTensor.from_local(x.to_local().clone(), device_mesh, their_src)

            def theirs(peer=peer, placements=their_dst):
                return peer.redistribute(placements=placements).to_local()

            assert torch.equal(x.reshard(our_dst).to_local(), theirs())
            our_time, their_time = race([partial(x.reshard, our_dst), theirs], repeats, warmups=0)
            ratios[f"{','.join(src)} to {','.join(dst)}"] = their_time / our_time
        results.append(ratios)
    return results


if __name__ == "__main__":
    print("Reshard on 2x2 gloo ranks: DTensor's time over ours (higher is better)")
    for (name, *_), ratios in zip(CASES, mw.launch(measure, 4)[0], strict=True):
        worst = min(ratios, key=ratios.get)
        print(
            f"  {name}: {geometric_mean(ratios.values()):.2f}x geometric mean of {len(ratios)} pairs; "
            f"worst {ratios[worst]:.2f}x ({worst}), best {max(ratios.values()):.2f}x, "
            f"{sum(ratio < 1 for ratio in ratios.values())} below 1"
        )
