"""Auditing labels, and selecting the images to label next."""
