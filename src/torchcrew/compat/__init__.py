"""Other libraries' names, for scripts that move here by changing an import line."""
