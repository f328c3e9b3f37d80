"""Starting and supervising processes on this machine."""
