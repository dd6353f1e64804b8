"""Speculation on a modelled H100, with this machine as its host. docs/gpu.md gives the assumptions.

The scheduler, drafters, tuner, masks and graph launcher are the engine's own, and take the time that they take here.
Only the device is modelled: `device.py` keeps its clock, and `networks.py` stands in for the target and the head.
"""
