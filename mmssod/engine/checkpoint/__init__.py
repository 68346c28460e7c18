"""Reading and writing checkpoints, and restoring models and runs from them."""
