"""Code that runs inside the template and the ranks that it starts."""
