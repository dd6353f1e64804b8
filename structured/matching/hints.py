"""What lookup drafters are told about a constrained reply. Hints guide drafts, and never change a mask."""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.structured.json_schema.summary import SchemaSummary
from surefoot.structured.quotes.source import Source
from surefoot.structured.tools.reader import CallReader


class CallHints(NamedTuple):
    """The hints for a reply that may call tools."""

    start: CallReader  # at the start of the reply
    schema_summaries: Sequence[SchemaSummary | None]  # of each tool's arguments


class DraftHints(NamedTuple):
    """The likely form of a reply. The default knows nothing."""

    schema_summary: SchemaSummary | None = (
        None  # of the JSON value; with tools, of the answer of a reply that calls none
    )
    calls: CallHints | None = None
    continued_text: bytes = b""  # the start of the reply, if the prompt ends with it
    source: Source | None = None  # of the quotes, if there are any
