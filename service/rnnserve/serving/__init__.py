"""Models in service: settings, the registry, batching, streams and metrics. No HTTP, and no CuPy."""
