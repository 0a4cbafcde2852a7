"""What the user states, and the checked form of it that the solver reads."""
