"""This package takes a fitted model to its trained runs."""
