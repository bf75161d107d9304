from autotune.runtime.sandbox.worker import main

main()
