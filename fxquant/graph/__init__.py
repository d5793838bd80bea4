"""What is known about nodes, which op a node is, and how to match and edit graphs."""
