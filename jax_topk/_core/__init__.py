"""What every operation shares: native modules, argument checks and row-wise primitives."""
