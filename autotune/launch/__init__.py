"""Starting, placing and supervising ranks."""
