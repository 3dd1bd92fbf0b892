"""What is behind `workflow/probes.py`.

`subject` puts a user's configuration on the `tasks`. `known_answers` judges what it learns there,
and `mechanics` whether it compiles and resumes rightly.
"""
