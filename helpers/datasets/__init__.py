"""Photos in: single files, class folders and the published data sets."""
