"""Data sets as streams of batches on a device."""
