"""A candidate run on shapes alone."""
