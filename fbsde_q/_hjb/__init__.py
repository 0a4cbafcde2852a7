"""Continuous control: implicit finite differences and policy iteration for the HJB equation."""
