"""The Helion rival. `registry` and `choices` load without Helion; the other modules need it."""
