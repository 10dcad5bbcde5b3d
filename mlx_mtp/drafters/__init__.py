"""Things that guess the next tokens. A drafter decides speed, never content."""
