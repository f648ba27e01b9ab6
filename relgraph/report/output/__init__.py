"""The files that `relgraph analyze` writes."""
