"""The pictures of the docs. Each module computes some, and draws them with `draw()`."""
