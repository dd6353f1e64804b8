"""Strings that are exact spans of a source text: `x-quote`. docs/quotes.md describes them.

A schema is compiled with no source, and its grammar takes a quote for any string. Then, for each request:

1. `source` indexes the text, with the word boundaries that `boundaries` finds.
2. `extents` finds where the spans that meet a quote's pattern and lengths start and end.
3. `binding` puts a `span_regex` of those spans in each quote's place, and prunes the shape graph again.
4. The guard enforces that graph like any other, with the tokens that `token_table` finds along the source.
5. `spans` says where in the source each quote of the reply is.
"""
