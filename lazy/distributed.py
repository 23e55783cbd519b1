"""Only here so that `import lazygrad.distributed` says what to use instead."""

raise ImportError("there is no lazygrad.distributed: for data parallelism use lazygrad.nn.distributed, on MPI")
