"""One HTML page of what runs did."""
