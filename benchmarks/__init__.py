"""Benchmarks: `python -m benchmarks` measures rnnserve beside its peers (docs/performance.md)."""
