"""Finds the Python state that a graph takes as fixed, and notices when it changes.

`reads` follows a step as it runs, and `reach` turns what it uses into `places`. Before each call
of the graph, `watch` checks those by their `stamps`. Now and then `retrace` runs the step's Python
again, for what no place shows.

`python_state` uses the same places to copy and put back an algorithm's attributes, with no graph.
"""
