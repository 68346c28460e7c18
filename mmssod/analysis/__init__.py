"""Folds, tables and plots of runs. Only the modules that run a detector import PyTorch."""
