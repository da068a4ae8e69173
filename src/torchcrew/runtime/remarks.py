"""What the library has told the user about this run, and a History's report must repeat."""

remarks: list[str] = []
