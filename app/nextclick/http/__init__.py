"""The HTTP API, and the security middleware applied to every route."""
