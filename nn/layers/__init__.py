"""The layers, one family a file. `lazygrad.nn` exports them."""
