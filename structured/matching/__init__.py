"""The parts of a `Matcher`, one job each."""
