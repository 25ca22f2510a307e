"""What each worker has cached, and what it is about to."""
