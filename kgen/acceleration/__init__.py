"""Inference optimizations: caching, step skipping, fused attention and CPU kernels."""
