"""What a coordinator shows of itself: the report on a run, the page, and metrics."""
