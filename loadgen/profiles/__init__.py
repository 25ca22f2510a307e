"""Estimates a profile from a model's config.json and a GPU's data sheet.

`deploy/up.py` imports this package on a bare node, so it needs only the standard library of Python 3.9.
"""


class EstimateError(Exception):
    """Says why there is no estimate, and what to change."""
