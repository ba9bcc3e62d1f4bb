"""reduce_grouped: the public function, its primitives, its kernels and its XLA reference."""
