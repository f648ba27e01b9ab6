"""A run trains here, by its loop, learner, checkpoints and ranks."""
