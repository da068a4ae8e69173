"""A run at the user's terminal: its output, its signals and the debugger's prompt."""
