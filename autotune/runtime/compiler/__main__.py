from autotune.runtime.compiler.server import main

main()
