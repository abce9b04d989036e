"""From a function in MLX operations to the body of a kernel, which is the same on every device."""
