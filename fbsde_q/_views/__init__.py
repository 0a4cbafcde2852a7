"""Views of a solution: plots, HTML and xarray. They get its values only through its queries."""
