"""Regular expressions with intersection and complement, which describe every string, number and key in a grammar.

The engine:

- `char_ranges`: sets of characters, as sorted ranges of code points.
- `regex`: the `Regex` type, its constructors, and matching by derivatives.
- `edges` restricts a regex's first or last character, and `elimination` turns an automaton into a regex.

How a user's pattern is read:

- `pattern_syntax` rewrites other dialects into Python's, and `pattern_parser` parses that into a `pattern_tree`.
- `char_sets` and `pattern_reading` say what the tree's leaves mean in each dialect.
- `pattern_search` finds the tree in one text, for the last check.

What is translated into a `Regex`:

- `patterns` (with `pattern_loops`): a user's pattern. `formats`: JSON Schema's string formats.
- `numbers`: a range of numbers. `multiples` checks `multipleOf` by arithmetic instead.
- `json_text`: the last step for a string, from a regex for its contents to a regex for its JSON text.
"""
