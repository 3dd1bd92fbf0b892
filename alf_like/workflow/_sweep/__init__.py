"""The work of the `grid_search` command, and of `train --seeds`.

`space` reads the JSON, `search` chooses settings from it, `sweep` takes each through its
trials, which run in a `pool`, and `results` ranks them. `seeds` is a sweep of one setting.
"""
