"""The command line of a benchmark, which selects among its `measure_NAME` functions."""

import argparse
import json
from pathlib import Path

from benchmarks import records


def create_device_parser():
    """Return a parent parser with `--device`, to which a benchmark adds its own options."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    return parser


def select_suites(parser, suites):
    """Parse the command line. Return the options, and the selected suites by name."""
    suites_by_name = {suite.__name__.removeprefix("measure_"): suite for suite in suites}
    parser.add_argument("suites", nargs="*", choices=suites_by_name, help="default: all")
    options = parser.parse_args()
    return options, {name: suites_by_name[name] for name in options.suites or suites_by_name}


def run_suites(description, suites, parent=None):
    """Run the selected suites, continuing past failures, and return the exit status.

    With a `parent` parser, each suite is called with the parsed options.
    """
    parser = argparse.ArgumentParser(description=description, parents=[parent] if parent else [])
    parser.add_argument("--json", type=Path, help="also save every time here")
    options, selected = select_suites(parser, suites)
    results = {}
    for name, suite in selected.items():
        with records.record_outcome(f"suite {name}"):
            results[name] = (suite(options) if parent else suite()).rows
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    return int(len(results) < len(selected))
