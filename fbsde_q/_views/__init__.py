"""Ways to look at a solution: plots, HTML and xarray. They know it only by its queries."""
