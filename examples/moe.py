"""Train a small mixture of experts with its experts on different ranks, and compare with one process.

python examples/moe.py --ranks 4

A model of transformers needs only `mw.parallelize(model, mw.Mesh({"ep": 4}))`. This one routes its tokens itself.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

import meshwright as mw

VOCABULARY, WIDTH, EXPERTS, CHOICES = 64, 32, 6, 2


class Mixture(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh, self.router = mesh, nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).topk(CHOICES)
        routed = mw.dispatch_tokens(tokens, choices, EXPERTS, self.mesh)
        # From here to combine, tensors are plain and this rank's own. It may have no tokens, or no experts.
        experts = zip(routed.tokens.split(routed.counts), routed.local(self.up), routed.local(self.down), strict=True)
        outputs = [F.gelu(rows @ up) @ down for rows, up, down in experts]
        return x + routed.combine(torch.cat(outputs) if outputs else routed.tokens, weights).view_as(x)


def train(steps):
    mesh = mw.Mesh({"ep": mw.world_size()})
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Mixture(mesh), Mixture(mesh), nn.Linear(WIDTH, VOCABULARY))
    if mesh.size > 1:
        model = mw.parallelize(model, mesh, plan={"*.up": "ep", "*.down": "ep"})
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(steps):
        ids = torch.randint(VOCABULARY, (5, 17))
        loss = F.cross_entropy(model(ids).flatten(0, 1), (ids.flatten() + 1) % VOCABULARY)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a mixture of experts on local processes.")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    parallel, single = mw.launch(train, args.ranks, args.steps)[0], train(args.steps)
    for step, (ours, expected) in enumerate(zip(parallel, single, strict=True), 1):
        print(f"step {step}: loss {ours:.6f} on {args.ranks} ranks, {expected:.6f} on one")
