"""Shows a run: on the console as it goes, in trackers, and as a web page."""
