"""Hand-written mixtures of experts, with the forms of experts and the loops over them that are found in the wild."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HIDDEN, EXPERTS, CHOICES = 8, 12, 5, 2


class Gated(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, dim=-1)
        return self.down(self.dropout(F.silu(gate) * up))


class Centered(nn.Linear):
    """An expert whose rows depend on each other, and on their order."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x - x.sum(0) / 7).cumsum(0).tanh()


class Mixture(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.router = loop, nn.Linear(WIDTH, EXPERTS)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(CHOICES)
        return self.loop(self, x, chosen, weights).view_as(x)


class Listed(Mixture):
    def __init__(self, loop, expert=Gated):
        super().__init__(loop)
        self.experts = nn.ModuleList(expert() for _ in range(EXPERTS))

    def expert(self, number, rows):
        return self.experts[number](rows)


class Stacked(Mixture):
    def __init__(self, loop):
        super().__init__(loop)
        self.num_experts = EXPERTS
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / 3) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(EXPERTS, HIDDEN))

    def expert(self, number, rows):
        return F.gelu(F.linear(rows, self.up[number], self.bias[number])) @ self.down[number]


class FlatExperts(Mixture):
    def __init__(self, loop):
        super().__init__(loop)
        self.n_experts = EXPERTS
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS * HIDDEN, WIDTH) / 3) for _ in range(2))

    def expert(self, number, rows):
        up = self.up[number * HIDDEN : (number + 1) * HIDDEN]
        return F.relu(rows @ up.T, inplace=True).matmul(self.down.view(EXPERTS, HIDDEN, WIDTH)[number])


def flat(*tensors):
    return [x.flatten(0, 1) for x in tensors]


def by_one_hot(layer, *inputs):
    x, chosen, weights = flat(*inputs)
    out, masks = torch.zeros(x.shape, dtype=x.dtype, device=x.device), F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for number in range(EXPERTS):
        choice, token = torch.where(masks[number])
        rows = layer.expert(number, x[None, token].reshape(-1, WIDTH))
        out.index_add_(0, token, (rows * weights[token, choice, None]).to(x.dtype))
    return out


def by_where(layer, x, chosen, weights):
    out = torch.zeros_like(x)
    for number in range(EXPERTS):
        row, place, choice = torch.where(chosen == number)
        if len(row):
            out[row, place] += weights[row, place, choice].unsqueeze(-1) * layer.expert(number, x[row, place])
    return out


def by_masks(layer, x, chosen, weights):
    out = torch.zeros_like(x)
    for choice in range(CHOICES):
        for number in range(EXPERTS):
            if (chosen[..., choice] == number).any():
                mask = chosen[..., choice] == number
                out[chosen[..., choice] == number] += (
                    layer.expert(number, x[mask]) * weights[..., choice][mask][:, None]
                )
    return out


def by_copies(layer, *inputs):
    x, chosen, weights = flat(*inputs)
    x = x.repeat_interleave(CHOICES, dim=0)
    out = torch.empty_like(x)
    for number in range(EXPERTS):
        out[chosen.flatten() == number] = layer.expert(number, x[chosen.flatten() == number])
    return (out.view(*weights.shape, -1) * weights[..., None]).sum(1)


def by_sorting(layer, *inputs):
    x, chosen, weights = flat(*inputs)
    order, counts = chosen.flatten().argsort(stable=True), F.one_hot(chosen, EXPERTS).sum((0, 1)).tolist()
    parts = x.index_select(0, order // CHOICES).split(counts)
    rows = torch.cat([layer.expert(number, part) for number, part in enumerate(parts)])
    return torch.zeros_like(x).index_add(0, order // CHOICES, rows * weights.flatten()[order, None])


def by_grouped_mm(layer, *inputs):
    x, chosen, weights = flat(*inputs)
    order, ends = chosen.flatten().argsort(stable=True), F.one_hot(chosen, EXPERTS).sum((0, 1)).cumsum(0).int()
    rows = F.grouped_mm(F.grouped_mm(x[order // CHOICES], layer.up.mT, offs=ends).tanh(), layer.down, offs=ends)
    return torch.zeros_like(x).index_add(0, order // CHOICES, rows * weights.flatten()[order, None])


def with_capacity(layer, *inputs):
    """Each expert takes only its first tokens, and the output is read between the turns."""
    x, chosen, _ = flat(*inputs)
    out = torch.zeros_like(x)
    for number in range(EXPERTS):
        token = (chosen == number).any(-1).nonzero().squeeze(-1)[:4]
        out.index_add_(0, token, layer.expert(number, x[token] + out.view(-1)[:WIDTH]))
    return out


def on_all_tokens(layer, x, chosen, weights):
    shares = (F.one_hot(chosen, EXPERTS) * weights[..., None]).sum(-2)
    return sum(layer.expert(number, x) * shares[..., number, None] for number in range(EXPERTS))


SPARSE = by_one_hot, by_where, by_masks, by_copies, by_sorting
LOOPS = *SPARSE, with_capacity, on_all_tokens


class Block(nn.Module):
    def __init__(self, mixture):
        super().__init__()
        self.norm, self.mixture = nn.LayerNorm(WIDTH), mixture

    def forward(self, x):
        return x + self.mixture(self.norm(x))


def model_of(form, *args):
    torch.manual_seed(0)
    return nn.Sequential(Block(form(*args)), Block(form(*args))).double()
