"""The peers' side of each comparison. SBX and mctx run in the environment of `make sbx`."""
