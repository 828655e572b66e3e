"""Builds a sandbox from a recipe: an image, and a Dockerfile's steps run in the sandbox's VM."""
