"""Short programs that use lazygrad."""
