"""Writers of random-weight checkpoints, shared by the tests and the benchmarks."""
