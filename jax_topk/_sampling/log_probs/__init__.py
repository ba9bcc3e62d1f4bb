"""log_probs."""
