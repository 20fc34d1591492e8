"""Controllers for rigs: set points, bounds and limits in place of a learned reward."""
