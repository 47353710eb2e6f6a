from mirage_tl.cli import main

raise SystemExit(main())
