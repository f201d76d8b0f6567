"""Row-sparse gradients and TensorFlow's other training pieces, for JAX."""
