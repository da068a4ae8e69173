import sys

from torchcrew.cli.main import main

sys.exit(main())
