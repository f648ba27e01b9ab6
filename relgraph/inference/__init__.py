"""Using a model: evaluation, export, timing."""
