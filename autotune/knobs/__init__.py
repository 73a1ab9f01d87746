"""The settings that can be searched, and the space of their values for one job."""
