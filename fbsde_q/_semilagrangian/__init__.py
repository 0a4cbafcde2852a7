"""The semi-Lagrangian scheme on a tensor grid: its step, error estimate and refinement."""
