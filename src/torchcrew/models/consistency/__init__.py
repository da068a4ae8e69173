"""The checks that compare the ranks with each other while they train, and at each save."""
