"""Measurements of accuracy and speed, and the independent answers that they use."""
