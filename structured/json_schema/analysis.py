# TEMPORARY ALIAS of compile_schema.py (the whole file)
from surefoot.structured.json_schema.compile_schema import compile_schema

analyse = compile_schema
