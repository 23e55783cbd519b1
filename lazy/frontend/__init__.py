"""`Tensor`: views, autograd and PyTorch's ops, written in the primitives."""
