"""The commands. Each is `python -m alf_like.bin.NAME` and `alf-like NAME`."""
