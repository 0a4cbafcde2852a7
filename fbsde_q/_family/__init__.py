"""One network for a family of problems."""
