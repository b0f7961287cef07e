"""`gpujobs`: the lifecycle of the operators, from a terminal."""
