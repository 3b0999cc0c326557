# The defaults of MatchSettings. This group applies if data.task is dedupe or link.
