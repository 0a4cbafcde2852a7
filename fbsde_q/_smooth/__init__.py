"""Schemes for smooth values: tensor trains, and the residual estimate for them and for bases."""
