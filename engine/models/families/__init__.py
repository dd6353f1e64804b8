"""The model families of our own decoder, one to a file. registry.py lists them."""
