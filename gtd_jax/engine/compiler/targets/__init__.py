"""The processors that the compiler writes for, and the two emitters: `vectors` and `teams`."""
