"""From layers to a program. All but `torchao` run in a child process."""
