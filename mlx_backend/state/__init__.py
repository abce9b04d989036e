"""What an optimizer remembers between steps, and how that is laid out in arrays."""
