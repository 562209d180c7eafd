"""Tables in memory, of any library, as columns."""
