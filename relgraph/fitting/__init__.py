"""From a config to a model that meets its budget."""
