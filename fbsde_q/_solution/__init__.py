"""What a solve returns: queries and the report."""
