"""The scheduler: it cuts a graph into fused kernels and plans their memory."""
