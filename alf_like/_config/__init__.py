"""Gin: reading files, applying bindings, finding those without effect, and ALF's dialect."""
