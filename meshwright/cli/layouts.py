"""`meshwright show` and `meshwright plan`. Neither starts a process."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from meshwright.base import limits
from meshwright.base.errors import LayoutError
from meshwright.base.terminal import Terminal
from meshwright.cli import values
from meshwright.cli.output import write_text
from meshwright.placement.layout import Layout, Shape, check_shape
from meshwright.placement.mesh import Mesh
from meshwright.placement.picture import Picture, show
from meshwright.placement.picture_grid import example_shape
from meshwright.placement.topology import nominal
from meshwright.reshard.planner.memory import quick_to_list
from meshwright.reshard.planning import plan_reshard

_LINKS = ("intra_bandwidth", "inter_bandwidth", "intra_latency", "inter_latency")
_RANGES = "The number of ranges to cut, counted once for each split of their dim,"


def configure_show(parser: ArgumentParser) -> None:
    parser.add_argument("layout", help='one entry per tensor dim, as in "dp, zigzag(cp)"')
    parser.add_argument("--shape", type=values.shape, help="as in 8x16 (default: a small one that fits)")
    _add_common(parser)
    parser.set_defaults(run=_show)


def configure_plan(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("src", help='the layout to start from, as in "dp, _ | sum(tp)"')
    add("dst", help="the layout to reach")
    add("--shape", type=values.shape, required=True, help="as in 8x16")
    _add_common(parser)
    add("--to-mesh", type=values.axes, help="the mesh of dst, if it is another")
    add("--to-ranks", type=values.ranks, help="the ranks of that mesh")
    add("--dtype", type=values.dtype, default="float32", help="(default: %(default)s)")
    add("--memory-limit", type=values.size, metavar="BYTES", help="for each rank's scratch memory, as in 64MiB")
    add(
        "--ranks-per-host",
        type=values.positive,
        metavar="N",
        help="plan for hosts of this size, with the links assumed under torchrun",
    )
    for link, where in (("intra", "inside a host"), ("inter", "between hosts")):
        add(f"--{link}-bandwidth", type=values.size, metavar="BYTES", help=f"per second and rank, {where}, as in 50GB")
        add(f"--{link}-latency", type=float, metavar="SECONDS", help=f"of a round of messages {where}")
    parser.set_defaults(run=_plan)


def _add_common(parser: ArgumentParser) -> None:
    parser.add_argument("--mesh", type=values.axes, required=True, help="axes and sizes, as in dp=2,tp=4")
    parser.add_argument("--ranks", type=values.ranks, help="the mesh's ranks, as in 0,2,4-9 (default: from 0)")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write the picture to this file")


def _show(options: Namespace) -> int:
    layout = Layout(Mesh(options.mesh, options.ranks), options.layout)
    shape = example_shape(dict(layout.dims), layout.mesh) if options.shape is None else options.shape
    limits.DRAWN_RANGES.check(_ranges(shape, layout), _RANGES)
    picture = layout.picture(shape)
    _draw([picture])
    if options.svg:
        write_text(options.svg, picture.svg())
    return 0


def _plan(options: Namespace) -> int:
    mesh = Mesh(options.mesh, options.ranks)
    other = Mesh(options.to_mesh or options.mesh, options.to_ranks) if options.to_mesh or options.to_ranks else mesh
    links = {name: value for name in _LINKS if (value := getattr(options, name)) is not None}
    if links and not options.ranks_per_host:
        raise LayoutError("Bandwidths and latencies need --ranks-per-host.")
    topology = replace(nominal(options.ranks_per_host), **links) if options.ranks_per_host else None
    src, dst = Layout(mesh, options.src), Layout(other, options.dst)
    ranges, ranks = _ranges(options.shape, src, dst), max(mesh.size, other.size)
    limits.DRAWN_RANGES.check(ranges, _RANGES)
    # Other plans are one step, which needs no search.
    if src.partials or dst.partials or topology or options.memory_limit is not None:
        searching = "With partial values, hosts or a memory limit,"
        limits.SEARCHED_RANGES.check(ranges, f"{searching} {_RANGES.lower()}")
        limits.SEARCHED_RANKS.check(ranks, f"{searching} the number of ranks")
        pairs = ranks * min(options.ranks_per_host or 1, ranks)
        limits.SEARCHED_HOST_PAIRS.check(pairs, "The number of ranks times the ranks per host")
    plan = plan_reshard(options.shape, src, dst, options.dtype, topology, options.memory_limit)
    _draw(plan.pictures())
    print(plan)
    if quick_to_list(plan.steps):
        print(f"  scratch memory: {plan.peak_bytes:,} bytes on the fullest rank")
    if options.svg:
        write_text(options.svg, plan.svg())
    return 0


def _ranges(shape: Shape, *layouts: Layout) -> int:
    """Estimate the work of cutting a tensor. Each of a dim's nested splits goes through its ranges."""
    return sum(
        partition.most_ranges(shape[dim], layout.mesh) * sum(len(factor.splits) for factor in partition.factors)
        for layout in layouts
        for dim, partition in layout.resolve(len(check_shape(shape))).dims
    )


def _draw(pictures: Sequence[Picture]) -> None:
    console = Terminal()
    for picture in pictures:
        show(picture, console)
        console.print()
