"""The only code that names anything private of torch, one file for each feature."""
