"""Private torch interfaces, kept in one place so that a new torch release is checked in one place."""
