"""What a `Solution` is made of: its table, its report, and sample paths under its policy."""
