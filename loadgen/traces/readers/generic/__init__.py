"""Reads any file that has a record for each request: a trace of lengths and block ids, or a log of bodies and usage.

reader.py           sorts the records into requests, headers and other lines
checks.py           refuses files that would be misread
sums.py             notices rows that add up other requests
unused_counts.py    refuses files whose token counts would go unused, and advises how to read them
unused_columns.py   names the other unused columns that may matter
bodies.py           works out lengths, sessions and outcomes from a logged body and its reply
duplicates.py       merges the lines that are about one request
"""

from loadgen.traces.readers.generic.reader import GenericReader

__all__ = ["GenericReader"]
