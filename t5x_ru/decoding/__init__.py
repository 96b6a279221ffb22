"""Compiled search loops that know no architecture."""
