"""Lowers the confidence of quotes that compete for one mention in the source.

A model that does not find a field in the text often copies its neighbour's value, and is sure of each token.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

from surefoot.engine.fields.json_layout import ValueSpan
from surefoot.structured.quotes.source import Source
from surefoot.structured.quotes.spans import Span


def shared_confidences(
    confidences: Mapping[ValueSpan, float], spans: Mapping[str, Span], source: Source
) -> dict[ValueSpan, float]:
    """Returns new confidences for an object's fields that quote the same text more often than the source has it.

    The mentions are divided among them in proportion to their confidences, and each is multiplied by its share.
    """
    groups: dict[tuple[ValueSpan, Span], list[ValueSpan]] = defaultdict(list)
    for value in confidences:
        if value.pointer in spans and value.parent is not None and value.parent.first_byte == b"{":
            groups[value.parent, spans[value.pointer]].append(value)
    shared = {}
    for (_, (start, end)), values in groups.items():
        num_mentions = len(list(islice(source.find_all(source.text[start:end]), len(values))))
        total = sum(confidences[value] for value in values)
        if num_mentions < len(values) and total:
            for value in values:
                shared[value] = confidences[value] * min(1.0, num_mentions * confidences[value] / total)
    return shared
