"""Rewrites of the float graph that leave its results as they are."""
