"""What the chat keeps on disk: history, settings and exports."""
