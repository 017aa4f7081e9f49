"""The public calls, which run functions of one environment over a batch."""
