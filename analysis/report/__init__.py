"""What an analysis shows: its answer in words, its tables and figures, and the page that holds them all."""
