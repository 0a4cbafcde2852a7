"""A-posteriori error estimates, and the truncated domain. docs/accuracy.md describes them."""
