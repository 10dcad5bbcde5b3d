"""One file an API: its body becomes a request, and events become its replies."""
