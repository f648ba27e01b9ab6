"""This package uses a model: it loads, evaluates, exports, times and measures it."""
