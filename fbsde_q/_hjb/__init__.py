"""Continuous control: implicit, monotone finite differences for the HJB equation (equation 3)."""
