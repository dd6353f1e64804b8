"""Models with random weights, for `surefoot selfcheck`, the benchmarks and the tests. They need no download."""
