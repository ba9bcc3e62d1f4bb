"""Selection along an axis."""
