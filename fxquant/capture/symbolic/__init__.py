"""The symbolic tracing front end."""
