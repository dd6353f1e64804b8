"""`surefoot train-head`: records the target's replies, and trains an EAGLE-3 head on them."""
