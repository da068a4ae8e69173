"""History, its files, its plots and its trackers."""
