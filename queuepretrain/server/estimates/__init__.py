"""How long a job will take, before it starts."""
