"""Questions about one configuration, which need no dynamics."""
