"""Language models and heads. A model family is one file in families/ and one line in registry.py."""
