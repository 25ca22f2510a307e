"""What a run leaves: its records, their score, and the folder that holds both."""
