// A persistent pool of threads for jobs that last microseconds.
//
// Not OpenMP, whose barriers wait for every thread: here a job ends when its tasks do, so a thread
// that the system has set aside delays nobody. It also spares macOS a runtime library.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "platform.h"

namespace qdiff {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Calls task(0) to task(count - 1), in any order. Each thread starts on a contiguous share, so
  // that its memory streams, and then takes from the far ends of the others'.
  template <class Task>
  void run(int count, const Task& task) {
    if (count > 1 && threads() > 1) {
      return run(count, &task, [](const void* f, int i) { (*static_cast<const Task*>(f))(i); });
    }
    for (int i = 0; i < count; i++) task(i);
  }

 private:
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // The next task in the low half, and the end in the high.
  };
  struct Sleepers {
    std::mutex mutex;
    std::condition_variable wake;
    std::list<Thread> workers;
  };

  void run(int count, const void* task, void (*call)(const void*, int));
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<Sleepers> sleepers_ = std::make_unique<Sleepers>();
  const int owner_;
  alignas(128) std::atomic<uint64_t> job_{0};
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace qdiff
