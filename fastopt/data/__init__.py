"""Checked input, and the row layouts that kernels read."""
