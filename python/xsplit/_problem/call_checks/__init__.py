"""Checks of a whole call. They give a problem, or raise before anything is launched."""
