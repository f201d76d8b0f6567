"""The gradient tape: recording ops, and walking back through them."""
