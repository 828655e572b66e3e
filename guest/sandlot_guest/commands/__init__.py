"""Commands: starting them, their input and output, and their exits."""
