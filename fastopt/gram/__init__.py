"""Least squares by way of a Gram matrix, where X is far from square."""
