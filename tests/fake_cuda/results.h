/* The driver's result codes. */
#pragma once

#define RESULTS(X)                                                                                 \
    X(SUCCESS, 0)                                                                                  \
    X(INVALID_VALUE, 1)                                                                            \
    X(OUT_OF_MEMORY, 2)                                                                            \
    X(NOT_INITIALIZED, 3)                                                                          \
    X(DEINITIALIZED, 4)                                                                            \
    X(INVALID_DEVICE, 101)                                                                         \
    X(INVALID_CONTEXT, 201)                                                                        \
    X(JIT_COMPILER_NOT_FOUND, 221)                                                                 \
    X(INVALID_HANDLE, 400)                                                                         \
    X(ILLEGAL_STATE, 401)                                                                          \
    X(NOT_FOUND, 500)                                                                              \
    X(NOT_READY, 600)                                                                              \
    X(ILLEGAL_ADDRESS, 700)                                                                        \
    X(CONTEXT_IS_DESTROYED, 709)                                                                   \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712)                                                         \
    X(HOST_MEMORY_NOT_REGISTERED, 713)                                                             \
    X(NOT_SUPPORTED, 801)                                                                          \
    X(STREAM_CAPTURE_UNSUPPORTED, 900)                                                             \
    X(STREAM_CAPTURE_INVALIDATED, 901)                                                             \
    X(STREAM_CAPTURE_IMPLICIT, 906)                                                                \
    X(CAPTURED_EVENT, 907)

#define RESULT_CODE(name, code) CU_##name = code,
enum { RESULTS(RESULT_CODE) };
