"""Convs and linears in integers.

An algorithm (direct, boxed, Winograd or depthwise) stages part of the input in its worker's scratch, sums
one block of output channels there in int32, and hands the sums to `epilogue`. The three routines are compiled
apart, so layers share them whatever their shapes.
"""
