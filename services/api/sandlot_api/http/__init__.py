"""The HTTP server: authentication, inputs, problems, SSE and OpenAPI."""
