"""Other processes, in which a compile or a launch may crash or hang without harm."""
