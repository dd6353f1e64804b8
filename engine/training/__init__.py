"""`surefoot train-head`: records the target's replies, and trains a head on them."""
