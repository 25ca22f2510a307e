"""Results for people: terminal tables, charts and the HTML page."""
