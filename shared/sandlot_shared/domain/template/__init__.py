"""A template's stream: its builds, the versions that they add, and the versions' tags.

A version's bytes are a snapshot with a stream of its own, which commits together with this one.
"""
