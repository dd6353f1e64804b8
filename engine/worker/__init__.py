"""Runs one scheduled step on the device."""
