"""Boxes, regions, views and box arithmetic."""
