"""Checks of single values and tensors."""
