"""Learning from a saved run."""
