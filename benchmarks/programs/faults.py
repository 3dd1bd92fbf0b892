"""The faults that the tests plant. Importing them loads torch, which a suite must not."""


def planted():
    from planted import PLANTED

    return PLANTED
