/* CUDA_MEMCPY2D and CUDA_MEMCPY3D. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { IN_HOST = 1, IN_DEVICE, IN_ARRAY, IN_EITHER };

typedef struct {
    size_t x, y;
    int type;
    uint64_t host, device, array;
    size_t pitch;
} Side2D;

typedef struct {
    size_t x, y, z, level;
    int type;
    uint64_t host, device, array, reserved;
    size_t pitch, height;
} Side3D;

typedef struct {
    Side2D from, to;
    size_t width, height;
} Copy2D;

typedef struct {
    Side3D from, to;
    size_t width, height, depth;
} Copy3D;
