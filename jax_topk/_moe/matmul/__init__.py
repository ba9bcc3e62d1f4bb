"""grouped_matmul: the public function, its primitives, their kernels and XLA references."""
