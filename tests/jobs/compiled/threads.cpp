// One thread spins in a template, one waits in epoll_wait again and again, and the main one sleeps.
#include <sys/epoll.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

namespace grid {
template <class Cell>
struct Solver {
  __attribute__((noinline)) void relax(const std::vector<Cell> &) const {
    for (volatile int step = 0;;) step = step + 1;  // CULPRIT relax
  }
};
}  // namespace grid

static void poll_events() {
  epoll_event event;
  for (int events = epoll_create1(0), step = 0;; step++) {
    for (volatile int work = 0; work < 20000;) work = work + 1;
    if (epoll_wait(events, &event, 1, step % 2) < 0) _exit(4);  // a pause would give EINTR
  }
}

static inline void nap() { std::this_thread::sleep_for(std::chrono::hours(1)); }  // CULPRIT nap

int main() {
  std::thread solver([] { grid::Solver<double>().relax({}); }), poller(poll_events);
  std::fclose(std::fopen("armed", "w"));
  nap();
}
