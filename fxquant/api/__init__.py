"""The public calls. Each checks its arguments and strings passes together."""
