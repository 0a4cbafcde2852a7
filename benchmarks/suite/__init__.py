"""The speed suite: whole solves, peers at equal true error, and scaling."""
