"""The messages between our processes, and the connections that carry them."""
