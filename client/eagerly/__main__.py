from eagerly.cli import main

main()
