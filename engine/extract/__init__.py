"""Extraction: a value with quotes and confidences from each of many texts."""
