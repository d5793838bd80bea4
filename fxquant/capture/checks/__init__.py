"""Finds what a graph would get wrong about the model, and says why."""
