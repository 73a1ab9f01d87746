"""What a browser gets without the token: the page's own files, the list of routes, and reports by their links."""
