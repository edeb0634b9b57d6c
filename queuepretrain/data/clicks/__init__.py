"""Search logs, and the links between images that their clicks give."""
