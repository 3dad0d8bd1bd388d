from cilcore.cli.entry_point import run_and_exit

run_and_exit()
