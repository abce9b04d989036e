"""How golden records are made: their inputs, their tolerances and their files."""
