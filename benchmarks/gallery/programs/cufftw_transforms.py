"""cuFFTW, NVIDIA's C++ library with FFTW's interface: five round trips of a field of 512 cubed.

It takes host pointers, and makes its own copies. No Python array library of the GPU is imported.
"""

import ctypes

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from benchmarks.gallery.programs.job import Job, Results, run

FORWARD, BACKWARD, ESTIMATE = -1, 1, 1


def round_trips(field: np.ndarray, job: Job) -> None:
    fftw = ctypes.CDLL(load_nvidia_dynamic_lib("cufftw").abs_path)
    fftw.fftwf_plan_dft_3d.restype = ctypes.c_void_p
    data = ctypes.c_void_p(field.ctypes.data)
    plans = [
        ctypes.c_void_p(fftw.fftwf_plan_dft_3d(*field.shape, data, data, sign, ESTIMATE))
        for sign in (FORWARD, BACKWARD)
    ]
    if not all(plans):
        raise RuntimeError("cuFFTW could not make its plans")
    with job.phase():
        for _ in range(5):
            for plan in plans:
                fftw.fftwf_execute(plan)
            field /= field.size


def main(job: Job) -> Results:
    size = 16 if job.tiny else 512
    field = np.random.default_rng(0).random((size, size, 2 * size), np.float32).view(np.complex64)
    if job.cpu:
        with job.phase():
            field = np.fft.ifftn(np.fft.fftn(field))
    else:
        round_trips(field, job)
    return {"field": field[::7, ::5, ::3]}


if __name__ == "__main__":
    run(main)
