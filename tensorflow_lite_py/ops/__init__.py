"""The clip family, fractional pooling and retrieval."""
