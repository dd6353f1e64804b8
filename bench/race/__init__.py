"""Surefoot against llama.cpp, through both their servers: `python -m surefoot.bench.race`."""
