"""Several agents as one algorithm. To each group's own algorithm, its agents are more rows."""
