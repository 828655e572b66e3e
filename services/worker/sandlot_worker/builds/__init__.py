"""Builds a template's VM from a recipe: an image, and Dockerfile steps that run in that VM."""
