"""From messages to styled lines, in blocks small enough to redraw in any frame."""
