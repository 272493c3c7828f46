"""`python -m conformance`"""

from torchcert.launch import main

raise SystemExit(main())
