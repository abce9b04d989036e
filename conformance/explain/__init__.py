"""What `refopt explain` shows: the symbols within a step, and paths over a landscape."""
