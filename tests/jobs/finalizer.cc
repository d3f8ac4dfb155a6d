// Gives Horovod's pool of finalizer threads work that stands in for an unfinished NCCL kernel.
#include <unistd.h>

#include <functional>

using Execute = void (*)(void* pool, std::function<void()> work);

extern "C" void launch(Execute execute, void* pool) {
  execute(pool, [] {
    while (access("release", F_OK) != 0) usleep(10000);
  });
}
