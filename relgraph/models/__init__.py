"""Models as immutable plans, and what a plan costs."""
