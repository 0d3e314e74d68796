"""One file or folder for each method. Its class holds the settings, and imports torch only to compute."""
