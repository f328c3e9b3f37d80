"""Monitoring of a coordinator: the report on a run, the HTML status page, and Prometheus metrics."""
