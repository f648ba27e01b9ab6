"""This package holds the optional methods: distillation, graph search and robustness."""
