"""The error estimate, and the choice of the next plan."""
