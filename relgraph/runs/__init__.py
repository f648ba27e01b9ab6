"""From a config to a fitted model, and the folder that each of its runs keeps."""
