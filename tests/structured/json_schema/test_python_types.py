"""What can be generated for a Python type validates as that type. pydantic is the oracle."""

import datetime as dt
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, StringConstraints, Tag, TypeAdapter

from surefoot import GrammarError, compile_grammar
from surefoot.structured.constraint import read_constraint
from surefoot.structured.grammar import compiler_for
from surefoot.structured.tokens.bitmask import allows

NOON = dt.datetime(2024, 5, 19, 12, 0, 30)
INDIA = dt.timezone(dt.timedelta(hours=5, minutes=30))


class Card(BaseModel):
    kind: Literal["card"] = "card"
    network: Literal["credit"] = "credit"


class Debit(BaseModel):
    kind: Literal["card"] = "card"
    network: Literal["debit"] = "debit"


class Bank(BaseModel):
    kind: Literal["bank"] = "bank"
    ok: bool = True


class First(BaseModel):
    version: Literal[1] = Field(default=1, alias="v")


class Second(BaseModel):
    version: Literal[2] = Field(default=2, alias="v")
    inner: "Annotated[First | Second, Field(discriminator='version')] | None" = None


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Trimmed(BaseModel, str_strip_whitespace=True, str_min_length=2, str_max_length=3):
    name: str


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


# Each type, and values that must be possible.
CASES = {
    "decimal": (Decimal, [12.5, "12.50", "-3"]),
    "money": (limited(Decimal, max_digits=4, decimal_places=2), [19.99, "99.90", 7]),
    "price": (limited(Decimal, gt=0, le=30, decimal_places=2), [19.99, 0.07, 30]),
    "digits": (limited(Decimal, max_digits=3), [999, 9.99, "0.123", "12.5"]),
    "rate": (limited(Decimal, ge=0, max_digits=2, decimal_places=2), [0.25, "0.0"]),
    "cents": (limited(Decimal, multiple_of=Decimal("0.01")), [19.99]),
    "quarters": (limited(Decimal, multiple_of=Decimal("0.25"), ge=0, le=9), [1.75]),
    "datetime": (dt.datetime, ["2024-05-19T12:00:00", "2024-02-29T12:00:00Z", "2024-05-19T12:00:00.5+02:00"]),
    "naive": (pydantic.NaiveDatetime, ["2024-05-19T12:00:00"]),
    "aware": (pydantic.AwareDatetime, ["2024-05-19T12:00:00-08:00"]),
    "time": (dt.time, ["09:30:00", "09:30:00Z"]),
    "hours": (limited(dt.time, ge=dt.time(9), lt=dt.time(9, 0, 2)), ["09:00:00", "09:00:01.5"]),
    "dates": (limited(dt.date, gt=dt.date(2019, 12, 30), le=dt.date(2020, 1, 2)), ["2019-12-31", "2020-01-02"]),
    "past": (pydantic.PastDate, ["1815-12-10"]),
    "future": (pydantic.FutureDatetime, ["2999-01-01T00:00:00", "2999-01-01T00:00:00-08:00"]),
    "moments": (limited(dt.datetime, gt=NOON, le=NOON.replace(second=32)), ["2024-05-19T12:00:32"]),
    "zoned": (
        limited(pydantic.AwareDatetime, ge=NOON.replace(tzinfo=INDIA), lt=NOON.replace(day=27, tzinfo=INDIA)),
        ["2024-05-19T12:00:30+05:30", "2024-05-23T00:00:00Z"],
    ),
    "timedelta": (dt.timedelta, ["P3DT4H", "PT90M"]),
    "uuid": (uuid.UUID, [str(uuid.UUID(int=5))]),
    "uuid4": (pydantic.UUID4, [str(uuid.UUID(int=5, version=4))]),
    "url": (pydantic.AnyUrl, ["ftp://a.org/b", "mailto:a@b.org", "file:///etc"]),
    "http": (pydantic.HttpUrl, ["https://example.com/a?b=c#d", "http://10.0.0.1:8080"]),
    "address": (pydantic.IPvAnyAddress, ["10.0.0.1", "::1"]),
    "network": (ipaddress.IPv4Network, ["10.0.0.0/8", "192.168.1.128/25"]),
    "interface": (ipaddress.IPv4Interface, ["10.0.0.7/8"]),
    "fraction": (Fraction, ["1/3"]),
    "complex": (complex, ["1+2j"]),
    "base64": (pydantic.Base64Bytes, ["aGk="]),
    "bytes": (limited(bytes, max_length=2), ["hi"]),
    "stripped": (Annotated[str, StringConstraints(strip_whitespace=True, min_length=2, max_length=3)], ["a b"]),
    "config": (Trimmed, [{"name": "Al"}]),
    "int keys": (dict[int, bool], [{"-12": True}]),
    "positive keys": (dict[pydantic.PositiveInt, bool], [{"12": True}]),
    "enum keys": (dict[Size, bool], [{"2": True}]),
    "bool keys": (dict[bool, bool], [{"false": True}]),
    "decimal keys": (dict[Decimal, bool], [{"1.5": True}]),
    "datetime keys": (dict[dt.datetime, bool], [{"2024-05-19T12:00:00": True}]),
    "tag": (limited(Card | Bank, discriminator="kind"), [{"kind": "bank", "ok": False}]),
    "nested tags": (
        limited(limited(Card | Debit, discriminator="network") | Bank, discriminator="kind"),
        [{"kind": "bank"}, {"kind": "card", "network": "debit"}],
    ),
    "recursive tag": (limited(First | Second, discriminator="version"), [{"v": 2, "inner": {"v": 1}}]),
    "computed tag": (
        Annotated[
            Annotated[Card, Tag("card")] | Annotated[First, Tag("first")],
            Discriminator(lambda value: value.get("kind") or ("first" if "v" in value else None)),
        ],
        [{"kind": "card", "network": "credit"}, {"v": 1}],
    ),
}


def random_text(compiled, rng):
    """A random walk through the masks, which favours the ends of ranges."""
    matcher = compiled.grammar_matcher()
    index = compiled.vocabulary.index
    favourites = rng.sample(b'0099 ."}/', 4)
    text = bytearray()
    while True:
        mask = matcher.compute_mask()
        if mask.may_stop and rng.random() < 0.15:
            return bytes(text)
        candidates = [*rng.sample(favourites, rng.randrange(3)), *rng.sample(range(256), 256)]
        if len(text) > 40:
            candidates = [*b'}"', *candidates]
        byte = next((each for each in candidates if allows(mask.mask, index.with_text(bytes([each]))[0])), None)
        if byte is None:
            return bytes(text)
        assert matcher.consume_bytes(bytes([byte]))
        text.append(byte)


@pytest.mark.parametrize("name", CASES)
def test_whatever_is_generated_validates(name):
    kind, examples = CASES[name]
    constraint = {"json": kind, "max_whitespace": 0}
    grammar = compile_grammar(constraint)
    adapter = TypeAdapter(kind)
    for example in examples:
        assert grammar.admits(json.dumps(example, separators=(",", ":"))), example
    compiled = compiler_for(None).submit(read_constraint(constraint).job, 10).result()
    rng = random.Random(0)
    for _ in range(15):
        adapter.validate_json(random_text(compiled, rng))


def test_decimal_places_bound_a_number_or_are_refused():
    grammar = compile_grammar({"json": {"type": "number", "x-decimal-places": 1}})
    assert [grammar.admits(text) for text in ("1", "1.5", "1.55", "1e-5")] == [True, True, False, False]
    with pytest.raises(GrammarError, match="x-decimal-places"):
        compile_grammar({"json": {"type": "number", "x-decimal-places": "two"}})
