"""The steps behind the objects that users hold, each kept in the store under a key for what decides it."""
