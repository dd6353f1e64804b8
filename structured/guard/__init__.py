"""The guard: a second filter on a JSON grammar's token mask, for what the grammar leaves out.

That is `uniqueItems`, `contains`, counts of properties, `multipleOf`, free key order, quotes, and finishing within a
token budget (`on_length: "close"`). The guard allows a token only if a completion follows it: some text that makes the
reply a valid instance. It works on the shape graph that `json_schema` compiles.

1. `parser` follows the reply. `state`, `containers` and `keys` have what it keeps.
2. `suspects` chooses the tokens that the grammar may be wrong about, and `token_classes` groups those that are alike.
3. `liveness` says whether a state has a completion. `completion` and `closing` find a shortest one.
4. `reserve` bounds the length of any completion, so that a budget that is far away costs no search.
5. `guard` tries one token of each class, removes the classes that fail, and caches the result by state.
6. `quote_masks` takes the place of 2 and 5 inside a quote.
"""
