from objdet.cli import main

main()
