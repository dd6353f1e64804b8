"""Flags of options that are true, false or left to the engine."""

import pytest

from surefoot.engine.cli.flags import Parser, add_model_argument, add_option_flags, read_options


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("model", None),
        ("model --async-scheduling", True),
        ("--async-scheduling model", True),
        ("model --async-scheduling --seed 1", True),
        ("--no-async-scheduling model", False),
        ("--async-scheduling false model", False),
        ("model --async-scheduling=0", False),
        ("model --async-scheduling True", True),
        ("model --async-scheduling --no-async-scheduling", False),
    ],
)
def test_a_flag_is_bare_negated_or_has_a_value(line, expected):
    parser = Parser()
    add_model_argument(parser)
    add_option_flags(parser)
    args = parser.parse_args(line.split())
    config, _ = read_options(args)
    assert (args.model, config.async_scheduling) == ("model", expected)
