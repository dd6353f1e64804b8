"""The engine's loop: the scheduler, the sequences, and their outputs."""
