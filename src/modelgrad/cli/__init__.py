"""The command line: flags to calls, nothing more."""

from modelgrad.cli.commands import main as main
