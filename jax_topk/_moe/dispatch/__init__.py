"""dispatch: the public function, its primitive and its XLA reference."""
