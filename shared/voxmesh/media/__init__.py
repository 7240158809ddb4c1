"""Audio, image and video files, and the detectors of speech and of a turn's end."""
