from earmark.cli.main import main

main()
