"""Runs JAX's own operations on our kernels."""
