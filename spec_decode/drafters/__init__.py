"""Drafters that run on the device."""
