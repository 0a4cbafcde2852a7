"""What the user's functions do between any nodes, found by interval arithmetic."""
