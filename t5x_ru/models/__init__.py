"""The Transformer and its frozen configuration."""
