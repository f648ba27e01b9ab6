"""Relational graphs: making, measuring and listing them, and the wiring that they define."""
