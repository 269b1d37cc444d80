"""Turns arguments into a checked problem, or raises before anything is launched."""
