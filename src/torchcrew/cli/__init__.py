"""The torchcrew command: one file for each subcommand."""
