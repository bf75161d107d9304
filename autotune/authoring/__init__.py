"""For a kernel's author: did an edit help, what limits the winner, and does it still hold?"""
