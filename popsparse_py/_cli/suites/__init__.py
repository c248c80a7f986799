"""The benchmarks. Each module has `CASES`, and `DEVICE` if that is not the CPU."""
