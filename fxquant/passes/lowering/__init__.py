"""From the reference graph to regions of kernel steps."""
