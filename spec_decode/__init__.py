"""Speculative decoding: proposing draft tokens, and verifying them.

proposer.py is the entry point. It builds each draft (draft_builder.py) from the lookup drafters on the host (lookup/)
and one drafter on the device (drafters/), to a length that adaptive/ chooses, and writes it to draft_buffer.py.
verifier.py then decides how much of each draft the target accepts.
"""
