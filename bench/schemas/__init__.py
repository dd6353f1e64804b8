"""JSON Schema coverage and cost, beside other grammar libraries: `python -m surefoot.bench.schemas`."""
