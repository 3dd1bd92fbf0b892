"""The work of the `export` command.

`policy` and `model` make a run's agent a pure `function` of tensors, and `files` writes that.
"""
