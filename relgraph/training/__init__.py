"""One run: its loop, learner, checkpoints and records."""
