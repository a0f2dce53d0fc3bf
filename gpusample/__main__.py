from gpusample.cli import main

raise SystemExit(main())
