"""Passes over all the rows."""
