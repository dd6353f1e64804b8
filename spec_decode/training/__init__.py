"""Trains a head on recorded replies of the target. `engine/training/` records them, and runs the whole job."""
