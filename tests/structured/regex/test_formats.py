"""String formats against the standard library."""

import ipaddress
import random
import uuid

import pytest

from surefoot import compile_grammar


def random_128_bits(rng):
    """Most groups of 16 bits are zero, so that IPv6 addresses are shortened in every way."""
    return sum(rng.choice([0, 0, rng.getrandbits(16)]) << 16 * group for group in range(8))


@pytest.mark.parametrize(
    ("name", "from_int"),
    [
        ("ipv4", lambda number: ipaddress.IPv4Address(number % 2**32)),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", lambda number: uuid.UUID(int=number)),
    ],
)
def test_a_format_admits_what_the_standard_library_writes(name, from_int):
    rng = random.Random(0)
    grammar = compile_grammar({"json": {"type": "string", "format": name}})
    for _ in range(60):
        text = f'"{from_int(random_128_bits(rng))}"'
        assert grammar.admits(text), text
