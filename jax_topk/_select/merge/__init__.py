"""merge_top_k: the public function and its primitive."""
