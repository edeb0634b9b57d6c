"""What a user names as a data set: its layout, its splits and its rows. No torch."""
