"""top_k_dot."""
