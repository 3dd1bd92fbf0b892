"""Undoes what looking into an object costs, which is about a tenth of its methods' time."""

from typing import Any


def keep_fast(attributes: dict[str, Any]) -> None:
    """For the dictionary of an object's attributes.

    `vars` gives an object a dictionary that shares its keys with the class, and CPython does not
    specialise attribute access for those. `popitem` gives the dictionary keys of its own.
    """
    dict.__setitem__(attributes, "_alf_like_placeholder", None)
    dict.popitem(attributes)
