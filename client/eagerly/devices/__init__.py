"""Devices that are made of others: the seam, the parallel device, and its collectives."""
