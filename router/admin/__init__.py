"""What an operator calls: `/admin`, and `router status`."""
