"""Training an EAGLE-3 head."""
