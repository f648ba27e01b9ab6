"""Optional methods, a folder each. No package below knows them."""
