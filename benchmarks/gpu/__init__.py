"""`python -m benchmarks.gpu` measures the CUDA backend beside cuDNN and ncps (docs/gpu.md)."""
