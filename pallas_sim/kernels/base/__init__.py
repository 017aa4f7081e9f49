"""What every other part of the kernel layer builds on."""
