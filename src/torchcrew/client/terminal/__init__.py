"""The user's terminal during a run: output, input, signals and the debugger."""
