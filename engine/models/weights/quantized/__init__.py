"""Reads quantized safetensors checkpoints: AWQ, GPTQ, AutoRound, compressed-tensors, FP8 and ModelOpt."""
