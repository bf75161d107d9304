"""How to choose: the descent, the verdict, and recorded landscapes to try them on."""
