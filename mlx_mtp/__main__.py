from mlx_mtp.cli.main import main

raise SystemExit(main())
