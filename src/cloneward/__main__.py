from cloneward.cli.main import main

main()
