import os

# Set before torch and Triton are imported. The tests are for the CPU; `surefoot selfcheck` is for a GPU.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
