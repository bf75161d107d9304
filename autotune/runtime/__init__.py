"""What a program's call touches, from `kernel[grid](...)` to the launch.

A call arrives through `decorator`, or through `patch` and `adopted` if the kernel has Triton's own
tuner. `dispatch` launches a repeated call after one dictionary lookup, and hands any other to
`resolve`, which is the one way from a call to a config:

    lookup          finds a stored winner or reports a miss, and picks a fallback
    tuning.search   tunes a miss, and stores the winner
    checks          checks a config on a call that is unlike those on which it has passed

A kernel that has no tuner arrives through `patch` and `plain`, which resolves its launches in the
same way once `shares` has found them worth tuning.

`attributes` keeps up `cache` and the other attributes of Triton's tuner. `static` repeats a
function's launches without running its code, and `dynamo` stands in under `torch.compile`.
"""
