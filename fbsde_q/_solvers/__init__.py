"""The stages of a solve, the choice of its scheme, and the halving of delta over a scheme."""
