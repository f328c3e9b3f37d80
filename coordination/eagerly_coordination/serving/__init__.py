"""The coordinator as a server: streams in, the machine, a commit, replies out."""
