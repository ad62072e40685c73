from sweeps.cli.application import main

main()
