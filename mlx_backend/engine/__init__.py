"""One step, from a tree of gradients to new parameters and new state."""
