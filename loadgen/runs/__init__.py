"""Runs of a trace, live or in virtual time, with their records and scores."""
