import sys

from holo.cli.main import main, run_process

if sys.orig_argv[1:3] == ["-m", "holo"]:
    run_process()
else:
    main()  # a program that runs this module, such as a profiler, keeps its own exit handlers
