"""`surefoot selfcheck`: checks the kernels and the engine on a new machine, without downloading anything."""
