"""The kernel IR, and the skeletons that turn a group of nodes into it."""
