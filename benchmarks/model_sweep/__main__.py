"""Runs the sweep, and prints a line for each model type and axis.

    python -m benchmarks.model_sweep [TYPE ...] [--axes AXIS ...] [-v] [--results FILE] [--write]

Without types it runs all. The axis "tp_plan" is transformers' own tensor parallelism. With --results it keeps the
outcomes in a JSON file, beside those that are there already. With --write it puts them into docs/models.md.
"""

import argparse
import json
import traceback
from dataclasses import asdict
from pathlib import Path

import torch
import transformers as hf

from benchmarks.model_sweep.batches import TYPES
from benchmarks.model_sweep.measure import AXES, Outcome, expert_parameters, measure, on_one_device
from benchmarks.model_sweep.table import write_page
from benchmarks.model_sweep.tp_plan import with_tp_plan


def words_for(error, verbose):
    if verbose:
        traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def show(kind, axis, outcome, verbose):
    causes = "; ".join(f"{words} {details}" for words, details in outcome["causes"][: None if verbose else 3])
    verdict = f"FAULT {outcome['fault']}" if outcome["fault"] else causes or "ok"
    print(f"{kind:28} {axis:4} {outcome['share'] or 0:4.0%} {verdict}", flush=True)


def sweep(kind, axes, verbose):
    """Return a type's outcome by axis, or the words for why it does not run on one device."""
    try:
        model, batch, expected = on_one_device(kind)
    except Exception as error:
        print(f"{kind:28} not built: {(words := words_for(error, verbose))}", flush=True)
        return words
    outcomes = {}
    for axis in axes if expert_parameters(model) else [axis for axis in axes if axis != "ep"]:
        try:
            outcome = measure(model, batch, expected, axis)
        except Exception as error:
            outcome = Outcome(words_for(error, verbose))
        outcomes[axis] = asdict(outcome)
        show(kind, axis, outcomes[axis], verbose)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(TYPES))
    parser.add_argument("--axes", nargs="*", default=AXES, choices=[*AXES, "tp_plan"])
    parser.add_argument("-v", "--verbose", action="store_true", help="print every cause, and tracebacks")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    file = options.results
    results = json.loads(file.read_text()) if file and file.exists() else {}

    def keep(kind, found):
        earlier = results.get(kind)
        results[kind] = earlier | found if type(earlier) is type(found) is dict else found
        if file:
            file.write_text(json.dumps(results))

    for kind in options.types:
        keep(kind, sweep(kind, [axis for axis in options.axes if axis in AXES], options.verbose))
    if "tp_plan" in options.axes:
        for kind, outcome in with_tp_plan(kind for kind in options.types if type(results[kind]) is dict):
            show(kind, "tp_plan", outcome, options.verbose)
            keep(kind, {"tp_plan": outcome})
    if options.write:
        write_page(results)


if __name__ == "__main__":
    main()
