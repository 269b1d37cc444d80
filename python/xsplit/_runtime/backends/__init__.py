"""Backends hold kernels. Checks and planning happen before them and know no vendor."""
