"""From a token cache to global batches."""
