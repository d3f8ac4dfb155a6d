/* Preloaded, this makes a thread that waits by yielding in a loop sleep between its tries. */
#include <unistd.h>

int sched_yield(void) { return usleep(1); }
