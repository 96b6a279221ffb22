"""Vocabularies, sentences and users' files. Nothing here imports JAX."""
