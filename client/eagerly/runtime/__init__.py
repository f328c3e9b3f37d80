"""The path of one op: its scope, its placement, the copies that it needs, and its dispatch."""
