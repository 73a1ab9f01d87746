"""An answer as changes to the user's own command and files."""
