"""This package declares the config keys, and reads the files and overrides that set them."""
