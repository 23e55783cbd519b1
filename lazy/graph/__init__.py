"""The immutable lazy graph, and its flat form that backends compile."""
