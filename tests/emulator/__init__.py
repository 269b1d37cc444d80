"""Runs the shipped AMD code objects on CPU tensors."""
