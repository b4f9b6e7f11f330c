"""Say where a tensor's pieces live; Meshwright does the rest, with the result that one device would give."""

from meshwright.attention import ring_attention
from meshwright.parallel.fully_shard import fully_shard
from meshwright.parallel.parallelize import parallelize
from meshwright.placement.errors import CommunicationError, LayoutError, MeshwrightError, UnsupportedError
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.placements import Partial, Replicate, Sections, Shard, Striped, Zigzag
from meshwright.reshard.launch import launch
from meshwright.reshard.planner import plan_reshard
from meshwright.reshard.simulate import simulate
from meshwright.reshard.topology import Topology
from meshwright.reshard.world import counters, rank, set_topology, world_size
from meshwright.tensor.convert import distribute, from_local
from meshwright.tensor.decide import FallbackWarning
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.resharding import reshard_all

__all__ = [
    "CommunicationError",
    "DistTensor",
    "FallbackWarning",
    "Layout",
    "LayoutError",
    "Mesh",
    "MeshwrightError",
    "Partial",
    "Replicate",
    "Sections",
    "Shard",
    "Striped",
    "Topology",
    "UnsupportedError",
    "Zigzag",
    "counters",
    "distribute",
    "from_local",
    "fully_shard",
    "launch",
    "parallelize",
    "plan_reshard",
    "rank",
    "reshard_all",
    "ring_attention",
    "set_topology",
    "simulate",
    "world_size",
]
