"""Turns a schema's shape graph into the graph for one source."""

import functools
from dataclasses import replace

from surefoot.errors import GrammarError
from surefoot.structured.json_schema.pruning import prune
from surefoot.structured.json_schema.shapes import ROOT_NODE, ScalarShape, Shape, ShapeGraph
from surefoot.structured.quotes.source import Source
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.work_limit import Deadline, OutOfTime

_MAX_PLACES_NAMED = 3


class NoQuoteError(GrammarError):
    """The source lacks a span that the schema cannot do without."""


def bind_graph(graph: ShapeGraph, source: Source, seconds: float) -> ShapeGraph:
    """The graph in which each quote is a span of the source, less the shapes that then have no instance."""
    try:
        with Deadline(seconds):
            return _bind(graph, source)
    except OutOfTime:
        raise GrammarError(
            f"fitting the schema's quotes to the source took over {seconds:g} s; simplify their patterns, "
            "shorten the source, or raise max_compile_seconds"
        ) from None


def _bind(graph: ShapeGraph, source: Source) -> ShapeGraph:
    spans_for = functools.cache(functools.partial(SpanRegex.of, source))
    unmet: dict[str, None] = {}  # an ordered set of pointers

    def bound(shape: Shape) -> Shape | None:
        if not isinstance(shape, ScalarShape) or shape.quote is None:
            return shape
        spans = spans_for(shape.quote)
        if spans is None:
            unmet[shape.quote.pointer] = None
            return None
        return replace(shape, regex=spans)

    nodes = [[shape for shape in map(bound, shapes) if shape is not None] for shapes in graph.nodes]
    result = ShapeGraph(nodes)
    prune(result)
    if not result.instances[ROOT_NODE]:
        raise _no_quote_error(list(unmet))
    # The grammar is still that of the whole graph, so the guard must look wherever it had to there.
    result.guarded_nodes = graph.guarded_nodes
    result.quote_nodes = graph.quote_nodes
    result.lacks_structure = any(map(_has_lost_structure, graph.nodes, result.nodes))
    return result


def _has_lost_structure(before: list[Shape], after: list[Shape]) -> bool:
    """Whether a node has lost an array or an object, or all its shapes, and so its place in its parents."""
    return bool(before and not after) or _num_containers(before) != _num_containers(after)


def _num_containers(shapes: list[Shape]) -> int:
    return sum(not isinstance(shape, ScalarShape) for shape in shapes)


def _no_quote_error(unmet: list[str]) -> NoQuoteError:
    if not unmet:
        return NoQuoteError("the source has too few different spans for the schema's unique quotes; lower minItems")
    places = " or ".join(unmet[:_MAX_PLACES_NAMED])
    return NoQuoteError(
        f"no span of the source fits the quote at {places}, and the schema needs one; allow null there, "
        "or give another source"
    )
