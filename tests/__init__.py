import os

ON_GPU = os.environ.get("SUREFOOT_TEST_GPU") == "1"
"""Set by `make test-gpu`. Otherwise a GPU is hidden, and Triton interprets."""

if not ON_GPU:  # before torch and Triton are imported
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
