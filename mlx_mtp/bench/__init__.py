"""The benchmark: the ladder of depths against off, and the cost of a pass by its rows."""
