"""The optimizers as users see them: their interface, settings, groups and checkpoints."""
