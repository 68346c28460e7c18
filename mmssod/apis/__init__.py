"""The Python functions that implement the commands."""
