"""Passes that spend more time for more accuracy, and the search behind `tune`."""
