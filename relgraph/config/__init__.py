"""Config keys, and the files and overrides that set them."""
