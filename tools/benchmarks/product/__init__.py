"""The verbs and the server, as users meet them."""
