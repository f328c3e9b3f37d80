"""Devices that are built on other devices: the `CustomDevice` base class, `ParallelDevice` and its collectives."""
