from modelgrad.cli import main

main(prog_name="modelgrad")
