// A library that links the CUDA runtime statically, and that memotable has no adapter for.
#include <cuda_runtime.h>

extern "C" int round_trip(const void *source, void *result, size_t nbytes) {
    void *on_device;
    cudaError_t error = cudaMalloc(&on_device, nbytes);
    if (error) return error;
    error = cudaMemcpy(on_device, source, nbytes, cudaMemcpyHostToDevice);
    if (!error) error = cudaMemcpy(result, on_device, nbytes, cudaMemcpyDeviceToHost);
    cudaFree(on_device);
    return error;
}
