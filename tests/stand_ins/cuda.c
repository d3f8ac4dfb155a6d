// A stand-in for libcuda.so.1. Like the real one, it spins while it waits for the GPU.
#include <sched.h>
#include <unistd.h>

int cuStreamSynchronize(void* stream) {
  while (access("release", F_OK) != 0) {
    sched_yield();
    usleep(200);  // to leave some CPU to the tests that run beside this one
  }
  return 0;
}
