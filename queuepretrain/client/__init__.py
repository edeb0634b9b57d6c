"""The side of the server's API that runs on a laptop. It never imports torch."""
