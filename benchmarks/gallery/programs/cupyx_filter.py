"""CuPy: a Gaussian filter over each slice of a mapped volume of 1024 cubed, in slabs of 32."""

import cupy
import cupyx.scipy.ndimage
import numpy as np
import scipy.ndimage

from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    shape = (64 if job.tiny else 1024,) * 3
    if not (path := job.folder / "volume.npy").exists():
        np.save(path, np.random.default_rng(0).integers(0, 4096, shape, np.uint16))
    volume, smooth = np.load(path, mmap_mode="r"), np.empty(shape, np.float32)
    xp, ndimage = (np, scipy.ndimage) if job.cpu else (cupy, cupyx.scipy.ndimage)
    to_host = np.asarray if job.cpu else cupy.asnumpy
    with job.phase():
        for start in range(0, len(volume), 32):
            slab = xp.asarray(volume[start : start + 32]).astype(np.float32)
            smooth[start : start + 32] = to_host(ndimage.gaussian_filter(slab, (0, 2, 2)))
    return {"smooth": smooth[::7, ::13, ::17]}


if __name__ == "__main__":
    run(main)
