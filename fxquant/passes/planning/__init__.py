"""Which nodes run in kernels, and where values are observed."""
