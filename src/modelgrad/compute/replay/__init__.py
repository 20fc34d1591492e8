"""The optional replay engine: it records a function once, and reruns it in compiled kernels."""
