"""A run's report: one HTML page, with its tables and figures as files beside it. See docs/report.md."""

from endoshot.engine.report.page import write_report

__all__ = ["write_report"]
