"""Chooses the draft length from measured acceptance rates and step times."""
