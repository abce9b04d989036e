"""Putting cases to a target, and explaining what it got wrong."""
