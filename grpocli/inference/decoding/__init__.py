"""The torch sampler: continuous batching, its cache and its kernels."""
