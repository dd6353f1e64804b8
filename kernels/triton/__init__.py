"""The Triton backend, which runs on a GPU or in Triton's interpreter."""
