#include "pool.h"

#include <chrono>
#include <thread>

namespace qdiff {
namespace {

constexpr int kSpins = 2000;  // Before a waiting thread starts to offer its core to others.
constexpr auto kStayAwake = std::chrono::milliseconds(2);  // Longer than the gap between steps.

// Returns the task taken from the front or the back of a range, or -1.
int take(std::atomic<uint64_t>& range, bool front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const uint64_t rest = front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
      return int(front ? uint32_t(seen) : rest >> 32);
    }
  }
  return -1;
}

void pause_for(int spins) { spins < kSpins ? relax() : std::this_thread::yield(); }

}  // namespace

Pool::Pool(int threads) : shares_(threads), owner_(process_id()) {
  try {
    for (int i = 1; i < threads; i++) sleepers_->workers.emplace_back([this, i] { serve(i); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (process_id() == owner_) {
    stop();
  } else {
    (void)sleepers_.release();  // A forked child has no workers to wait for.
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(sleepers_->mutex);
    stopping_ = true;
    job_++;
  }
  sleepers_->wake.notify_all();
  sleepers_->workers.clear();
}

void Pool::run(int count, const void* task, void (*call)(const void*, int)) {
  task_ = task, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t i = 0, n = threads(); i < n; i++) {
    shares_[i].range.store(count * (i + 1) / n << 32 | count * i / n, std::memory_order_release);
  }
  job_++;
  if (asleep_ && process_id() == owner_) {
    std::lock_guard lock(sleepers_->mutex);
    sleepers_->wake.notify_all();
  }
  work(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire); spins += spins < kSpins) {
    pause_for(spins);
  }
}

// A thread reads the job only while it holds one of its tasks, and the job cannot end before then.
void Pool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); i++) {
    auto& range = shares_[(thread + i) % threads()].range;
    for (int index; (index = take(range, i == 0)) >= 0; done++) call_(task_, index);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  const DefaultFloats floats;
  for (uint64_t seen = 0; !stopping_;) {
    std::chrono::steady_clock::time_point since;
    for (int spins = 0; job_.load(std::memory_order_acquire) == seen; spins++) {
      if (spins == kSpins) since = std::chrono::steady_clock::now();
      if (spins > kSpins && std::chrono::steady_clock::now() - since > kStayAwake) {
        std::unique_lock lock(sleepers_->mutex);
        asleep_++;
        sleepers_->wake.wait(lock, [&] { return job_ != seen; });
        asleep_--;
      }
      pause_for(spins);
    }
    seen = job_;
    work(thread);
  }
}

}  // namespace qdiff
