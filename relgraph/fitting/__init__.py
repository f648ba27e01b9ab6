"""Integer searches for widths that meet a budget, over any cost function."""
