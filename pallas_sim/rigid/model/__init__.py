"""What a scene is: its System, its tables and its State."""
