"""From layers to a program. Everything here runs in a child process."""
