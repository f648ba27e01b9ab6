"""Learning a graph."""
