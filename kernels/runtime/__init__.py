"""Gets work to the device: inputs, copies, launches and CUDA graphs."""
