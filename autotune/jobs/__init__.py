"""A command's work over many shapes."""
