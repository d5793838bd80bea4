"""A layer is a weight, and the products that the model's own code takes with it.

No module changes its class. The weight becomes a `Marked` tensor, to which torch hands every function that gets it,
and its module gains a child, the `Quantizer`, which observes those products or runs them in int8.
"""
