"""Self-contained HTML reports: page rendering, charts, text diffs and error patterns."""
