"""`python -m sandlot_cli.stack.host`, which the Makefile and the systemd installer run."""

from sandlot_cli.stack.host.prepare import main

main()
