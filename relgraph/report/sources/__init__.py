"""Reads run folders, tables and graph2nn's arrays into one tidy form."""
