"""What runs in processes apart from the server: reading uploads, training, scoring and exporting."""
