"""Recorded episodes in training: as demonstrations beside replay, or as all the data there is."""
