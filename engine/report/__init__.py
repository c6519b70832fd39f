"""A run's report: one HTML page, with its tables and figures as files beside it. See docs/report.md."""
