/* Whether a word of memory can be used, without the fault that trying would risk. The kernel reads
   it as a futex, or adds zero to it, and answers EFAULT where we would crash. */
#pragma once

#include <errno.h>
#include <linux/futex.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline bool is_readable(uintptr_t address) {
    uintptr_t word = address & -sizeof(int);
    return syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, word, 0) >= 0 ||
           errno != EFAULT;
}

/* If not, errno is EFAULT, unless a sandbox has refused to say. */
static inline bool is_writable(void *word) {
    unsigned unused = 0;
    int add_zero = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0);
    return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word, add_zero) >= 0;
}
