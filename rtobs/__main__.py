from rtobs.cli.app import main

main()
