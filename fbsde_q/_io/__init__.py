"""Files: saved solutions and checkpoints. docs/files.md describes their format."""
