"""The work of the `export` command.

`_policy` and `_model` make a run's agent a pure function of tensors, and `_files` writes that.
"""
