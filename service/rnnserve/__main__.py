from rnnserve.cli.main import main

main()
