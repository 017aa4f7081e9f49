"""The passes that turn a function of one item into a Pallas kernel over a block of items."""
