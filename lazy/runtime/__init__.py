"""Everything between a graph and a backend: cells, devices, plans and `jit`."""
