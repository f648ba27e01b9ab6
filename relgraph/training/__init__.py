"""This package trains one run, with its loop, learner, checkpoints and ranks."""
