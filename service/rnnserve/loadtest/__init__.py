"""The load generator behind `rnnserve loadtest`."""
