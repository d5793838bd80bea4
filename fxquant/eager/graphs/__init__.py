"""Fused graphs for the largest submodules that can be captured. They are only a fast path.

A `Gate` takes its module's calls. It runs a graph if one was captured from a call of the same form and its `Guard`
still holds, and otherwise the module's own code, whose children have gates too.
"""
