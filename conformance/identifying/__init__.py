"""Finds what an implementation should declare, from its outputs alone."""
