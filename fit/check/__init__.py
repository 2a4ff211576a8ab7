"""What a hand-written launch would do, and what is wrong with it."""
