from evt.cli.main import main

main()
