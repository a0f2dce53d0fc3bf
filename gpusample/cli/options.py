"""The subcommands and their options."""

import argparse
from collections.abc import Callable
from decimal import Decimal, InvalidOperation

from gpusample import __version__
from gpusample.cli import commands
from gpusample.cli.distribution_options import add_distribution_options
from gpusample.cli.parser import Parser
from gpusample.distributions import DISTRIBUTIONS
from gpusample.sequences import SEQUENCES


def _parse_count(text: str) -> int:
    """Parse a non-negative integer without rounding. It may be written as 1e9 or 0x1f."""
    try:
        value = Decimal(int(text, 16) if text.lower().startswith("0x") else text.strip())
        if 0 <= value < Decimal("1e100") and value == value.to_integral_value():
            return int(value)
    except (InvalidOperation, ValueError):
        pass
    raise argparse.ArgumentTypeError(
        f"must be an integer of at least 0, such as 1000 or 1e9, not {text.strip()!r}"
    )


def build_parser() -> Parser:
    parser = Parser(prog="gpusample", description="Random directions and rotations, and integrals.")
    parser.add_argument("--version", action="version", version=f"gpusample {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="{report,info,sample,integrate}")

    def add_command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Parser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    distribution_help = f"one of {', '.join(DISTRIBUTIONS)}"
    report = add_command(
        "report",
        commands.run_report,
        "print reference samples and integrals, with the device's speed",
    )
    report.add_argument(
        "-n", type=_parse_count, default=10**6, help="samples per integral (default 1e6)"
    )
    add_command("info", commands.run_info, "say which devices work, and why others do not")

    sample = add_command(
        "sample", commands.run_sample, "write samples to a file or to standard output"
    )
    sample.add_argument("distribution", metavar="DISTRIBUTION", help=distribution_help)
    sample.add_argument("-n", type=_parse_count, default=10, help="samples (default 10)")
    sample.add_argument(
        "-o", "--output", default="-", help="a .npy or .csv file (default: CSV to standard output)"
    )

    integrate = add_command(
        "integrate", commands.run_integrate, "estimate an integral over a distribution's support"
    )
    integrate.epilog = (
        "Exit status: 0 on success, 1 if the system or the device fails, 2 for invalid input, and "
        "3 if the printed estimate did not reach --rtol or --atol."
    )
    integrate.add_argument(
        "expression",
        help="arithmetic in x, y, z (and w; u1, u2, ... for unit-cube; only x for a scalar)",
    )
    integrate.add_argument(
        "--law",
        dest="distribution",
        default="uniform-sphere",
        help=f"{distribution_help} (default %(default)s)",
    )
    integrate.add_argument(
        "-n", type=_parse_count, help="samples (default 1e6), or with a tolerance, the maximum"
    )
    integrate.add_argument("--rtol", type=float, help="the target relative standard error")
    integrate.add_argument("--atol", type=float, help="the target standard error")
    integrate.add_argument(
        "--min-n", type=_parse_count, help="samples before a tolerance may stop the run"
    )
    integrate.add_argument(
        "--mean", action="store_true", help="estimate the expectation under the distribution"
    )
    integrate.add_argument("--json", action="store_true", help="print one JSON object")
    integrate.add_argument(
        "--checkpoint", metavar="FILE", help="save progress here, and resume from it"
    )

    for subparser in (report, sample, integrate):
        subparser.add_argument("--device", default="auto", help="auto, cuda, cuda:N, cpu or numpy")
        subparser.add_argument("--dtype", default="float64", help="float64 (default) or float32")
    for subparser in (sample, integrate):
        subparser.add_argument("--seed", type=_parse_count, help="default: fresh entropy")
        subparser.add_argument("--sequence", default="xorshift64*", help=", ".join(SEQUENCES))
        subparser.add_argument("--threads", type=_parse_count, help="CPU threads (default: all)")
        subparser.add_argument(
            "--progress", action=argparse.BooleanOptionalAction, help="show a progress bar"
        )
        add_distribution_options(subparser)
    return parser
