"""The stages of one environment, put together: forward dynamics and a time step."""
