"""The code that runs a user's script in a rank, and monitors it."""
