"""Measures between variables, which are the columns of a matrix."""
