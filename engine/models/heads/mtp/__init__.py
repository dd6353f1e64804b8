"""The multi-token prediction (MTP) head that Qwen3.5 checkpoints carry."""
