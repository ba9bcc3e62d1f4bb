"""max_over_ranks: the public function, its primitive and its XLA reference."""
