"""The process that imports torch once on each host, and forks the ranks."""
