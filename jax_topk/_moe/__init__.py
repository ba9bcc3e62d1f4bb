"""The parts of a mixture-of-experts layer."""
