"""Runs the command line as `python -m eagerly`."""

from eagerly.cli import main

main()
