"""The flags that name a job's files."""

import argparse


def add_file_flags(parser: argparse.ArgumentParser, names: tuple[str, str], input_help: str) -> None:
    """Adds the flags. `names` are the long ones of the input and the output."""
    input_flag, output_flag = names
    parser.add_argument(input_flag, "-i", dest="input", required=True, metavar="PATH", help=input_help)
    parser.add_argument(
        output_flag,
        "-o",
        dest="output",
        required=True,
        metavar="FILE",
        help="JSON Lines, in the input's order, or - for standard output. A job that was stopped is resumed.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Discard what the output holds, and start again.")
    parser.add_argument("--encoding", metavar="NAME", help="The input's encoding, if it is not Unicode: cp1252, say.")
