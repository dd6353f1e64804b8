"""The guard: a second filter on a JSON grammar's token mask, for what the grammar leaves out.

That is `uniqueItems`, `contains`, counts of properties, `multipleOf`, free key order, and finishing within a token
budget (`on_length: "close"`). The guard allows a token only if it can find a completion after it: some text that makes
the reply a valid instance. It works on the shape graph that `json_schema` compiles.

1. `parser` follows the reply character by character. `containers` has its state inside one array or object.
2. `completion` finds a shortest completion from a parser state.
3. `token_classes` groups the tokens that a parser state cannot tell apart.
4. `guard` tries one token of each class, and removes from the mask the classes that have no completion.
"""
