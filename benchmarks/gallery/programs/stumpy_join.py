"""STUMPY on Numba: the matrix profile of 500,000 readings against a reference of 20,000."""

import numpy as np
import stumpy

from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    readings, references, window = (60, 20, 8) if job.tiny else (500_000, 20_000, 256)
    rng = np.random.default_rng(0)
    series, reference = (rng.standard_normal(n).cumsum() for n in (readings, references))
    join = stumpy.stump if job.cpu else stumpy.gpu_stump
    with job.phase():
        profile = join(series, window, reference, ignore_trivial=False)
    return {"distances": profile.P_, "neighbors": profile.I_}


if __name__ == "__main__":
    run(main)
