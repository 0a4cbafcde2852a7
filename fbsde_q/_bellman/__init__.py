"""The Bellman operator of equation 6 on a grid, and the backward sweep."""
