"""What a granular scene is: its pytrees, its box and its prescribed motion."""
