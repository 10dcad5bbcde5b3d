"""What a sequence remembers between passes, and how a pass is undone."""
