"""From runs to answers: reading results, statistics, plots and the report."""
