"""The clip family and fractional pooling."""
