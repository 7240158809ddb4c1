"""The request path behind every protocol: admit, route and resume."""
