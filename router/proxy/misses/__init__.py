"""Finds out why a later turn missed its cache. It only watches: no decision depends on it.

tracker   remembers each conversation's last turn (turn), and puts the cause of a miss into the request's record
changes   compares two turns' prompts: where the client changed the prompt, and how much of it the second repeats
workers   says why a worker lacked a prompt that the client did not change
"""
