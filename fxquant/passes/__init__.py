"""The pipeline, one pass a file."""
