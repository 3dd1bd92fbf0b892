"""Several agents as one environment, whose observation and action have a part for each."""
