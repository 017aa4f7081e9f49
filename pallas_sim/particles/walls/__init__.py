"""What grains need of walls beyond `geometry/walls`."""
