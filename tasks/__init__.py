"""seqio tasks. Importing a module of this package imports TensorFlow."""
