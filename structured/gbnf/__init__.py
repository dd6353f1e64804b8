"""Grammars in llama.cpp's GBNF dialect. The libraries each read it differently, so no backend sees the user's text.

1. `parser` reads the text into rules. `escapes` reads its strings and character classes.
2. `translate` drops the rules that can never finish, and makes the `Ebnf` that backends take.
3. `simplify` rewrites rules so that their masks are cheap, without changing what they admit.

`tokens` has what the engine needs for a grammar that asks for whole tokens, such as `<think>`.
"""
