"""Regular expressions with intersection and complement, which describe every string, number and key in a grammar.

The engine:

- `char_ranges`: sets of characters, as sorted ranges of code points.
- `regex`: the `Regex` type, its constructors, and matching by derivatives.

What is translated into a `Regex`:

- `patterns`: a user's pattern. `formats`: JSON Schema's string formats.
- `numbers`: a range of numbers. `multiples` checks `multipleOf` by arithmetic instead.
- `json_text`: the last step for a string, from a regex for its contents to a regex for its JSON text.
"""
