"""Statistics on errors by model and seed. They know nothing of runs or files."""
