"""Looking inside a model at any stage."""
