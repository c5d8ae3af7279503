from kernelloop.cli import main

main()
