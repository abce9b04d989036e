"""`refopt lora`: mlx-lm's fine-tuning with these optimizers. It needs the extra `refopt[lora]`."""
