"""The torchcrew command and its subcommands."""
