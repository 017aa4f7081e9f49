"""The contacts of two posed shapes that have a closed form."""
