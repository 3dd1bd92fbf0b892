"""The work of the `grid_search` command.

`_space` reads the JSON, `_search` chooses settings from it, `_sweep` takes each through its
trials, which run in a `_pool`, and `_results` ranks them.
"""
