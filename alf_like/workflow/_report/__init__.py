"""The work of the `report` command.

`_runs` reads folders, with their `_curves`. `_comparison` groups them and applies `_statistics`.
`_plots` draws, and `_page` writes the files.
"""
