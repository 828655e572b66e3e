"""The commands that talk to the API. They use the SDK and nothing of the servers."""
