from fastcore_at.cli import main

main()
