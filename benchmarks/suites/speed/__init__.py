"""How fast things are. These need an idle machine."""
