"""Matrices that CI only samples."""

import pytest


def sampled(cases, *in_ci, marks=()):
    """Values for `parametrize`. Those outside `in_ci` run only in the sweep."""
    assert set(in_ci) <= set(cases)
    return [pytest.param(case, marks=[*marks] if case in in_ci else [*marks, pytest.mark.sweep]) for case in cases]
