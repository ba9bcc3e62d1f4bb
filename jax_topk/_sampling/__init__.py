"""filter_logits, sample and log_probs."""
