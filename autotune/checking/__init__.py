"""Keeps trial launches invisible to the caller, and keeps wrong configs from winning.

A *trial* is one run of a call with a candidate config. `tuning.bench` makes trials from these:

- `tensors` finds the tensors inside arguments, and which of them a trial reads and writes.
- `trial_memory` gives the trial private copies of those that it writes, and undoes its other
  effects, such as drawing random numbers.
- `checker` judges what the trial wrote, against the user's reference function if there is one,
  and otherwise by a vote: the result that most tile sizes agree on is right.
- `closeness` decides whether two results are equal, and tells rounding error from a fault.
- `fp4` converts the one dtype that torch cannot.
"""
