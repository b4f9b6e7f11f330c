"""Joins the ranks' shares of a batch into what the `collate_fn` would have made of all their examples."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from meshwright.base.errors import LayoutError
from meshwright.comm.agreement import all_values, raise_if_different
from meshwright.comm.fingerprint import digest
from meshwright.comm.world import communicator
from meshwright.integrations.loading.collation import Arrangement, Concatenated, Constant, Listed, arrangements
from meshwright.integrations.loading.exchange import exchange, first_ranks_of_shares
from meshwright.integrations.loading.split import Share, ShareCollator
from meshwright.parallel.containers import Path, replaced, tensors_and_rest, with_parts
from meshwright.parallel.data import join_shares
from meshwright.placement.mesh import Mesh


class JoinedLoader:
    """Yields the whole batches of a loader from `split_loader`, on `device`. All ranks of the mesh iterate together.

    Their tensors are DistTensors, so no data moves. If the `collate_fn` mixes its examples, or a batch has fewer of
    them than there are shares, the ranks exchange their examples instead, and one collates the whole batch.

    `loader` may also be a wrapper of such a loader. Its other attributes are forwarded.
    """

    def __init__(self, loader: Any, mesh: Mesh, device: torch.device) -> None:
        self.loader, self.mesh, self.device = loader, mesh, device
        self._senders = first_ranks_of_shares(mesh)
        self._arrangements: dict[Path, Arrangement | None] = {}
        self._batches = 0

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # A copy asks before it has one.
            raise AttributeError(name)
        is_split = name == "dataset" and isinstance(self.loader.collate_fn, ShareCollator)
        return getattr(self.loader.collate_fn if is_split else self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # A generator function would not start the loader, and so not draw its seed, if it is never advanced.
        return (self.finish(self._join(x) if isinstance(x, Share) else self._on_device(x)) for x in self.loader)

    def finish(self, batch: Any) -> Any:
        """A subclass may change each whole batch here."""
        return batch

    def _join(self, share: Share) -> Any:
        parts = tensors_and_rest(share.batch)
        known = self._arrangements
        own = {str(path): _describe(x, not isinstance(known.get(path), Concatenated)) for path, x in parts.items()}
        found = all_values([share.checksum, share.seed, own], self.mesh.ranks, "joining the shares of the batch")
        raise_if_different(
            {rank: f"examples with the checksum {checksum}" for rank, (checksum, _, _) in found.items()},
            "which examples form the next batch",
            "Give every rank the one-process loader: the same data and seed, and no DistributedSampler.",
        )
        seed, shares = found[self.mesh.ranks[0]][1], [found[rank][2] for rank in self._senders]
        if all(any(isinstance(fact, list) for fact in facts.values()) for facts in shares):  # All have tensors.
            self._batches += 1
            # Two shares can fit an arrangement by chance, so the trial is repeated, ever more rarely.
            if self._batches.bit_count() == 1:
                self._find_arrangements(share)
            # All ranks find alike that the shapes still differ, as when the function cuts rows to the shortest.
            with suppress(LayoutError):
                if self._can_join(shares):
                    return self._join_collated(share, parts, shares)
        examples = list(chain(*exchange(share.examples, self.mesh)))
        # One rank collates for all, since the function may have a random generator of its own.
        whole = self.loader.collate_fn.collate(examples, seed) if communicator().rank == self._senders[0] else None
        return self._on_device(exchange(whole, self.mesh, {0})[0])

    def _find_arrangements(self, share: Share) -> None:
        had_failed = None in self._arrangements.values()
        examples = exchange(share.examples, self.mesh, {0, 1})
        is_first = communicator().rank == self._senders[0]
        found = arrangements(self.loader.collate_fn.collate, examples[0], examples[-1]) if is_first else {}
        [self._arrangements] = exchange(found, self.mesh, {0})
        failed = ["batch" + "".join(f"[{key!r}]" for key in path) for path, x in self._arrangements.items() if not x]
        if failed and not had_failed and is_first:
            warnings.warn(
                f"The collate function mixes its examples, or has its own random generator, in {', '.join(failed)}. So "
                "one rank collates the whole batch for all, which is slow on many ranks.",
                stacklevel=1,
            )

    def _can_join(self, shares: list[dict[str, Any]]) -> bool:
        if any(list(facts) != list(map(str, self._arrangements)) for facts in shares):
            return False
        for path, arrangement in self._arrangements.items():
            facts = [share[str(path)] for share in shares]
            match arrangement:
                case Constant() if all(fact == facts[0] and fact for fact in facts):
                    continue
                case Listed() if all(fact is None for fact in facts):
                    continue
                case Concatenated(dim, sections) if all(isinstance(fact, list) for fact in facts):
                    kinds = {(len(shape), dtype) for shape, dtype, _ in facts}
                    if len(kinds) == 1 and all(len(x) > dim and x[dim] % sections == 0 for x, _, _ in facts):
                        continue
            return False
        return True

    def _join_collated(self, share: Share, parts: dict[Path, Any], shares: list[dict[str, Any]]) -> Any:
        concatenated = {path: x for path, x in self._arrangements.items() if isinstance(x, Concatenated)}
        rows = {path: x.rows(parts[path]) for path, x in concatenated.items()}
        widths = [
            [size for path, x in concatenated.items() for i, size in enumerate(facts[str(path)][0]) if i != x.dim]
            for facts in shares
        ]
        widest = [max(sizes) for sizes in zip(*widths, strict=True)]
        if any(sizes != widest for sizes in widths):
            # Only the collate function knows how to pad. It does so when it also gets the longest examples.
            longest = list(chain(*exchange(share.examples, self.mesh, _covering(widths, widest))))
            collator = self.loader.collate_fn
            if widths[collator.index] != widest:
                padded = tensors_and_rest(collator.collate(share.examples + longest, share.seed + 1 + collator.index))
                rows = {path: x.rows(padded[path])[: len(rows[path])] for path, x in concatenated.items()}
        joined = join_shares({str(path): self._on_device(x) for path, x in rows.items()}, self.mesh)
        whole = {path: self._on_device(x) for path, x in parts.items() if path not in rows}
        whole |= {path: x.from_rows(joined[str(path)]) for path, x in concatenated.items()}
        if lists := [path for path, x in self._arrangements.items() if isinstance(x, Listed)]:
            entries = exchange([parts[path] for path in lists], self.mesh)
            whole |= {path: type(parts[path])(chain(*(x[i] for x in entries))) for i, path in enumerate(lists)}
        return with_parts(share.batch, whole)

    def _on_device(self, value: Any) -> Any:
        return replaced(value, lambda x: x.to(self.device, non_blocking=True))


def _describe(part: Any, may_be_constant: bool) -> list[Any] | str | None:
    """Return what the other ranks must know of a part of a share."""
    if isinstance(part, Tensor) and part.layout == torch.strided and not part.is_nested:
        return [part.shape, str(part.dtype), digest([part]) if may_be_constant else None]
    return None if isinstance(part, list | tuple) else digest([type(part), part])


def _covering(widths: list[list[int]], widest: list[int]) -> set[int]:
    """Return a few shares that between them have the widest size in every dim."""
    chosen: set[int] = set()
    for place, size in sorted(enumerate(widest), key=lambda pair: -pair[1]):
        if all(widths[share][place] < size for share in chosen):
            chosen.add(next(share for share, sizes in enumerate(widths) if sizes[place] == size))
    return chosen
