"""Runs a planned call: dispatch, wheels, backends and drivers."""
