"""top_k_mask: the public function, its primitive and its XLA reference."""
