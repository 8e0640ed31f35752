"""Running a piece of the program so that it cannot have an effect, on any path and in any call."""
