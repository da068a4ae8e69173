"""Jobs that outlive one command: served, submitted and live ones."""
