"""Files: observer state, saved models and exports."""
