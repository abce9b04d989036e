"""What `refopt explain` shows: the values within a step, and paths over a landscape."""
