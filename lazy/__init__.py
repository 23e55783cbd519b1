"""PyTorch-style tensors, fused into WGSL kernels that run on any GPU."""
