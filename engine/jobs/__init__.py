"""Batch jobs: rows are read from a file, run a few at a time, and written to an output that a later run can resume."""
