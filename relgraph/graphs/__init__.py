"""Relational graphs: making, measuring and reading them, and the wiring that they define."""
