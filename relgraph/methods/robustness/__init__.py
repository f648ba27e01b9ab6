"""Errors on corrupted images."""
