"""Transcripts: the windows of speech that they come from, and their words, segments, languages and subtitles."""
