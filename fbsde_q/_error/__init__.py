"""A posteriori error estimates and the truncated domain. See docs/accuracy.md."""
