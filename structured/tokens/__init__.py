"""The vocabulary as bytes, and sets of tokens as bitmasks."""
