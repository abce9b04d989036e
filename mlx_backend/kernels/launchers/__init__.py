"""A launcher wraps the body of a kernel for one kind of device, and runs it there."""
