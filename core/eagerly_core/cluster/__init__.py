"""What a cluster is, and the files and names that describe one."""
