"""One module per command, each with `run(arguments, console)`, which returns the exit status."""
