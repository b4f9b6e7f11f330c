"""Describes which ranks share a host, and how fast the links are."""

import os
from dataclasses import dataclass
from numbers import Real

from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer


@dataclass(frozen=True, slots=True)
class Topology:
    """Describes hosts of consecutive ranks, so that reshards can spare the slow links between them.

    Each rank has one link to the others of its host, and one to the other hosts. The default bandwidths are the nominal
    ones of NVLink 4 and of a 400 Gb/s network card.

    Args:
        ranks_per_host: The number of ranks on each host.
        intra_bandwidth: The bytes per second that one rank receives from its own host.
        inter_bandwidth: The bytes per second that one rank receives from other hosts.
        intra_latency: The seconds that a round of messages inside a host takes at least.
        inter_latency: The same between hosts.

    In an all-gather on two hosts, each byte crosses between them only once:

    >>> mesh = mw.Mesh({"dp": 16})
    >>> src, dst = mw.Layout(mesh, "dp"), mw.Layout(mesh, "_")
    >>> mw.plan_reshard((1024,), src, dst, torch.int8, mw.Topology(ranks_per_host=8)).bytes_between_hosts
    1024
    """

    ranks_per_host: int
    intra_bandwidth: float = 450e9
    inter_bandwidth: float = 50e9
    intra_latency: float = 0.0
    inter_latency: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks_per_host", integer(self.ranks_per_host, "ranks_per_host", 1))
        if self.ranks_per_host >= 2**31:
            raise LayoutError(f"ranks_per_host is {self.ranks_per_host}, more than there can be ranks.")
        for name in ("intra_bandwidth", "inter_bandwidth", "intra_latency", "inter_latency"):
            value = getattr(self, name)
            least, unit = (1, "bytes per second") if name.endswith("bandwidth") else (0, "seconds")
            if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < 1e30:
                raise LayoutError(f"{name} must be a number of {unit}, from {least} to 1e30, not {value!r}.")

    @staticmethod
    def detect() -> "Topology | None":
        """Return the hosts that torchrun started, with nominal links, or None unless there are several of one size.

        It reads only what all ranks are told alike. Hosts may differ in LOCAL_WORLD_SIZE, and so would their plans.

        >>> import os
        >>> from unittest import mock
        >>> with mock.patch.dict(os.environ, WORLD_SIZE="16", GROUP_WORLD_SIZE="2"):  # As torchrun sets them.
        ...     mw.Topology.detect().ranks_per_host
        8
        """
        ranks, hosts = (os.environ.get(name, "") for name in ("WORLD_SIZE", "GROUP_WORLD_SIZE"))
        if not (ranks.isdecimal() and hosts.isdecimal()) or not 1 < int(hosts) <= int(ranks) or int(ranks) % int(hosts):
            return None
        return nominal(int(ranks) // int(hosts))


def nominal(ranks_per_host: int) -> Topology:
    """Return the links to assume where nobody gave any. The latencies are round guesses, not measurements."""
    return Topology(ranks_per_host, intra_latency=5e-6, inter_latency=20e-6)


def check_topology(topology: object) -> None:
    if topology is not None and not isinstance(topology, Topology):
        raise LayoutError(f"topology must be a Topology, as in Topology(ranks_per_host=8), not {topology!r}.")
