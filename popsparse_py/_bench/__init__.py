"""The benchmarks of `popsparse bench`."""
