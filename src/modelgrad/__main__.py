from modelgrad.cli.commands import main

main(prog_name="modelgrad")
