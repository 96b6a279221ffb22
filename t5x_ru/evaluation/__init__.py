"""Metrics and baselines. Nothing here imports JAX."""
