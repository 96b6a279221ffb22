import sys

from t5x_ru.cli.main import main

sys.exit(main())
