"""The formats that demonstrations come in."""
