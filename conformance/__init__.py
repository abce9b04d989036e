"""Golden records, and the means to hold any implementation of the rules to them.

`conformance.checking.runner.check` runs the cases, and `conformance.targets` has the adapters.
Nothing is imported here, so that the command line starts at once.
"""
