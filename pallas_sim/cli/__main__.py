import sys

from pallas_sim.cli import main

sys.exit(main())
