"""`python -m sandlot_cli`."""

from sandlot_cli.main import main

if __name__ == "__main__":
    main()
