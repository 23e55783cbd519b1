"""Only here so that `import lazygrad.nn.parallel` says what to use instead."""

raise ImportError("there is no lazygrad.nn.parallel: for data parallelism use lazygrad.nn.distributed, on MPI")
