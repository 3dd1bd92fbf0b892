"""The work of the `report` command.

`runs` reads folders, with their `curves`, and `baselines` reads stored ones. `comparison` groups
them and applies `statistics`. `plots` draws, and `page` writes the files.
"""
