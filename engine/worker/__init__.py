"""Runs one scheduled step on the device. model_runner.py drafts and runs the target, and sampler.py ends the step."""
