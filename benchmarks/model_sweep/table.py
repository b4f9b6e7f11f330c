"""Writes the sweep's results as the tables of docs/models.md."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from textwrap import fill

import transformers as hf

from benchmarks.model_sweep.measure import AXES
from benchmarks.model_sweep.tp_plan import NO_PLAN

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- generated -->\n"

_PRODUCTS = "Attention is written out as products, which gather keys and values"
CAUSES = {
    "bmm": _PRODUCTS,
    "baddbmm": _PRODUCTS,
    "select": "It indexes one token or head at a time",
    **dict.fromkeys(["mamba_selective_scan", "mamba2_chunk_scan"], "All heads of the scan need the same B and C"),
    "scatter_add_": "Sparse attention's indexer gathers its keys",
    "whole weights": "Over 10% of the blocks' weights stay whole",
    "whole experts": "The experts stay whole",
    "whole hidden states": "Hidden states arrive whole",
}
"""The words for a first cause. Any other is the name of an operator that gathers."""


def is_wholly_split(outcome):
    return not outcome["fault"] and not outcome["causes"]


def on_axis(results, axis):
    return {kind: x[axis] for kind, x in sorted(results.items()) if isinstance(x, dict) and axis in x}


def tables(results):
    lines = [f"These results are for transformers {hf.__version__}.", ""]
    lines += ["| Axis | Types | Exact | Wholly split | Median share |", "|---|--:|--:|--:|--:|"]
    for axis in AXES:
        found = on_axis(results, axis).values()
        exact, split = sum(not x["fault"] for x in found), sum(map(is_wholly_split, found))
        lines.append(f"| {axis} | {len(found)} | {exact} | {split} ({split / len(found):.1%}) | {_median(found)} |")
    if peer := on_axis(results, "tp_plan"):
        lines += ["", *_beside_tp_plan(on_axis(results, "tp"), peer)]

    groups = defaultdict(list)
    for axis in AXES:
        for kind, x in on_axis(results, axis).items():
            if not is_wholly_split(x):
                first = x["fault"] or x["causes"][0][0]
                groups[axis, x["fault"] or CAUSES.get(first, f"`{first}` gathers")].append(kind)
    lines += ["", "| Axis | Not wholly split, because | Types |", "|---|---|---|"]
    lines += [f"| {axis} | {cause} | {', '.join(kinds)} |" for (axis, cause), kinds in groups.items()]
    listed = {kind for kinds in groups.values() for kind in kinds}
    rest = [kind for kind in on_axis(results, "fsdp") if kind not in listed]
    unbuilt = [kind for kind, x in sorted(results.items()) if isinstance(x, str)]
    for words, kinds in [
        ("Wholly split on every axis", rest),
        ("Not tried, as the sweep cannot build or call them", unbuilt),
    ]:
        lines += ["", fill(f"{words}: {', '.join(kinds)}.", 120, break_on_hyphens=False)] * bool(kinds)
    return "\n".join(lines) + "\n"


def _beside_tp_plan(ours, peer):
    planned = [kind for kind, x in peer.items() if x["fault"] != NO_PLAN]
    both = [kind for kind in planned if peer[kind]["share"]]
    lines = [
        f"| tp on the same {len(peer)} types | No plan | Error | Other values | Exact | Median share where both run |"
    ]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for name, found, tried in [("Meshwright", ours, list(peer)), ("transformers' `tp_plan`", peer, planned)]:
        errors, exact = sum(not found[x]["share"] for x in tried), sum(not found[x]["fault"] for x in tried)
        counts = [len(peer) - len(tried), errors, len(tried) - errors - exact, exact, _median(map(found.get, both))]
        lines.append(f"| {name} | {' | '.join(map(str, counts))} |")
    return lines


def _median(outcomes):
    return f"{median(x['share'] for x in outcomes if x['share']):.0%}"


def write_page(results):
    before, _, after = PAGE.read_text(encoding="utf-8").split(MARK)
    PAGE.write_text(MARK.join([before, tables(results), after]), encoding="utf-8")
