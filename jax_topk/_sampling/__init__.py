"""filter_logits and sample."""
