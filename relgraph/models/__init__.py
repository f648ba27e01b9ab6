"""This package describes models as immutable plans, and counts their costs without torch."""
