"""Strings that are exact spans of a source text: `x-quote`. docs/quotes.md describes them."""
