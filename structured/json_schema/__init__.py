"""Compiles a JSON Schema into grammar rules for a backend, and into shapes for the guard.

The guard (`structured/guard`) is a second filter on each mask. It enforces what the grammar leaves out, such as
`uniqueItems`. `compile_schema` drives steps 2 to 6:

1. `sources` turns what the user gave (a dict, a file, a pydantic model) into JSON text.
2. `document` parses it and resolves references. `drafts` checks it against its metaschema. `loose_syntax` and
   `discriminator` read what generators write beside JSON Schema, and `cycles` refuses a reference with no end.
3. `normal_form` rewrites the subschemas that apply to one JSON value into disjunctive normal form: a list of
   `conjunction`s of `predicates`. `keywords` has the predicates for each keyword, and `goals` the branches of each
   choice. This step is exact.
4. `shape_builder` (with `scalars`) turns each conjunction into `shapes`: a regex for a scalar, and references to other
   nodes of the shape graph for an array or an object. This step may narrow, which is to leave out valid values.
5. `pruning` removes the shapes that have no instance. If none is left, `unsatisfiable` says why.
6. `rules` writes the shapes as a context-free grammar.

`summary` condenses the shapes for the lookup drafters, and `validator` checks each finished reply with `jsonschema`,
within the time limit of `check_budget`. `check_keywords` replaces the keywords that could not keep to it.
"""
