"""Models by name. Each file builds one library's, so that they fit the checkpoint if there is one."""
