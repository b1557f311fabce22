/* A stand-in for network storage, which a server gets by LD_PRELOAD. While its data directory has a file named
   slow_disk, each read of whole blocks takes half a millisecond longer. Any number of reads can wait side by side. */

#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK_BYTES = 8192, DELAY_NANOSECONDS = 500000 };

static void delay(size_t bytes)
{
    const struct timespec time = {.tv_nsec = DELAY_NANOSECONDS};

    if (bytes % BLOCK_BYTES == 0 && access("slow_disk", F_OK) == 0)
        nanosleep(&time, NULL);
}

ssize_t pread(int file, void *buffer, size_t bytes, off_t offset)
{
    delay(bytes);
    return syscall(SYS_pread64, file, buffer, bytes, offset);
}

ssize_t preadv(int file, const struct iovec *buffers, int count, off_t offset)
{
    delay(count > 0 ? buffers[0].iov_len : 1);
    return syscall(SYS_preadv, file, buffers, count, offset, 0L);
}

ssize_t pread64(int, void *, size_t, off64_t) __attribute__((alias("pread")));
ssize_t preadv64(int, const struct iovec *, int, off64_t) __attribute__((alias("preadv")));
