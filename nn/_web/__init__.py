"""Running in a browser: the files that `export_web` writes, and the ES module that loads them."""
