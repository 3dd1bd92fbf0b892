"""The peers' side of each comparison. All but SB3 run in environments that `make` sets up."""
