"""The runner, its training loop, and its process and error handling."""
