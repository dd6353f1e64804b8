# TEMPORARY ALIAS of token_classes.py (the whole file)
from surefoot.structured.guard.token_classes import TokenClasses as TokenClasses
