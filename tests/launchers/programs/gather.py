import json
import os
import sys
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
rows = world.gather([world.rank, *map(int, sys.argv[1:]), int(os.environ["OWN_RANK"])])
if world.rank == 0:
    Path(os.environ["JOB_RESULT_FILE"]).write_text(json.dumps(rows))
