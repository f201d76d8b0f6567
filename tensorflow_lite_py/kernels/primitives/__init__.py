"""The row operations: each a JAX primitive, with the plain form that defines it and its rules."""
