"""Decides how a checked call runs, from what the host knows. It touches no device."""
