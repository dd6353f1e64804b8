"""Reads a PEFT LoRA adapter, and merges it into its base model's weights as they load."""
