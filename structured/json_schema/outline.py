# TEMPORARY ALIAS of summary.py (the whole file)
from surefoot.structured.json_schema import summary

Key = summary.KeySummary
Sketch = summary.NodeSummary
Outline = summary.SchemaSummary
outline_of = summary.summarize
