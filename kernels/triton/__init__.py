"""The Triton twins of the reference ops, for a GPU or for Triton's interpreter."""
