"""The outcome of a check, for terminals, browsers and other programs."""
