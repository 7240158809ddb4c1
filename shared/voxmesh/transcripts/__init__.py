"""A transcript's segments, languages and subtitles."""
