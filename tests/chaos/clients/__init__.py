"""The workload: clients that record every answer for the checker."""
