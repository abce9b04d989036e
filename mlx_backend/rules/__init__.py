"""One file per update rule, as in `refopt.rules`, which has the equations."""
