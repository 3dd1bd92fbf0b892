"""What is behind `workflow/probes.py`.

`_subject` puts a user's configuration on the `_tasks`. `_ladder` judges what it learns there, and
`_mechanics` whether it compiles and resumes rightly.
"""
