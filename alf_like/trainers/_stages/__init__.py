"""A stage is a phase at work: what it trains, where its batches come from, and its metrics."""
