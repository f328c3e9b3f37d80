"""Keys, members and barriers: the rules, where they are stored, the service and its agents."""
