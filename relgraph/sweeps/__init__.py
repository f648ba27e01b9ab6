"""Sweeps: planning many runs, and running them on this machine or through Slurm."""
