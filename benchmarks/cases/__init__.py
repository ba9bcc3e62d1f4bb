"""What the figures in the docs are the times of."""
