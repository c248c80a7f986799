"""`keep_kernels`, and the versioned custom ops that exported programs call."""
