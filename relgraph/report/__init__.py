"""Turns runs into answers: sources are read as `Results`, compared, and written as a report."""
