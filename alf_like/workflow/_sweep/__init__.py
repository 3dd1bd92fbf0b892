"""The work of the `grid_search` command.

`space` reads the JSON, `search` chooses settings from it, `sweep` takes each through its
trials, which run in a `pool`, and `results` ranks them.
"""
