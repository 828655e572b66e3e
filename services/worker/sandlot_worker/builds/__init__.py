"""Builds a template's VM from a recipe: an image, a Dockerfile, or a list of steps."""
