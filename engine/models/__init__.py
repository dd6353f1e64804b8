"""Language models and EAGLE heads. A model family is one file here and one line in registry.py."""
