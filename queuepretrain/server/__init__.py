"""The training server: routes, jobs and the page."""
