"""What a rule implements, what it is given in a step, and what its trace says about it."""
