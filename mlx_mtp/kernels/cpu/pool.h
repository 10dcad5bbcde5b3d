// A thread pool for jobs of a few microseconds. No result depends on which thread ran a task.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace mtp {

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; ++id) std::thread([this, id] { serve(id); }).detach();
  }

  int threads() const { return shares_.size(); }

  // Runs task(0) ... task(count - 1). Each thread starts on its own contiguous share, which keeps
  // its prefetches useful, and then helps with the others', so an absent thread delays nothing.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || threads() == 1) {
      for (int i = 0; i < count; ++i) task(i);
      return;
    }
    std::lock_guard<std::mutex> one_job(caller_);
    task_ = &task;
    call_ = [](const void* body, int i) { (*static_cast<const Task*>(body))(i); };
    for (int id = 0; id < threads(); ++id) {
      shares_[id].next.store(int64_t(count) * id / threads(), std::memory_order_relaxed);
      shares_[id].end = int64_t(count) * (id + 1) / threads();
    }
    ++phase_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    ++phase_;
    for (int spins = 0; helpers_ > 0; ++spins) relax(spins);
  }

 private:
  // Long enough to span the gap between two passes, since waking a thread costs more than an op.
  static constexpr std::chrono::microseconds kStayAwake{8000};

  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  // Yields now and then, so that waiting never starves the thread that builds the next graph.
  static void relax(int spins) {
    if (spins % 64 == 63) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void work(int id) {
    for (int step = 0; step < threads(); ++step) {
      Share& share = shares_[(id + step) % threads()];
      for (int i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        call_(task_, i);
      }
    }
  }

  void await_change(uint64_t seen) {
    auto deadline = std::chrono::steady_clock::now() + kStayAwake;
    for (int spins = 0; phase_ == seen; ++spins) {
      relax(spins);
      if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [&] { return phase_ != seen; });
        --sleepers_;
      }
    }
  }

  void serve(int id) {
    for (uint64_t seen = 0;;) {
      await_change(seen);
      seen = phase_;
      if (seen % 2 == 0) continue;
      // Announce first and check again: the caller cannot leave a job that a helper has entered.
      ++helpers_;
      if (phase_ == seen) work(id);
      --helpers_;
    }
  }

  std::vector<Share> shares_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  alignas(64) std::atomic<uint64_t> phase_{0};  // odd while a job is open
  alignas(64) std::atomic<int> helpers_{0};
  std::atomic<int> sleepers_{0};
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
};

}  // namespace mtp
