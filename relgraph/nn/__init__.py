"""Plans as torch modules."""
