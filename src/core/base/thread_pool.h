#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "core/base/result.h"

namespace miser::base {

// Threads that run one function together, meeting at barriers. They spin briefly when they wait, and then sleep.
// One thread at a time may call run(), and takes part in it.
class ThreadPool {
 public:
  // One thread's view of a parallel region. Every thread must make the same calls to barrier() and share().
  class Member {
   public:
    int index() const { return index_; }
    int threads() const { return pool_->threads(); }

    void barrier() { pool_->barrier(); }

    // Calls work(item) once for each item below `count`, on some thread, and then waits for the other threads. A thread
    // goes through its own consecutive part, so that its reads form one stream, and then helps with the others'.
    template <class Work>
    void share(int64_t count, Work&& work) {
      const int size = threads();
      turn_ ^= 1;
      pool_->cursors_[index_].taken[turn_ ^ 1].store(0, std::memory_order_relaxed);
      for (int offset = 0; offset < size; ++offset) {
        const int owner = (index_ + offset) % size;
        const int64_t begin = count * owner / size;
        const int64_t length = count * (owner + 1) / size - begin;
        std::atomic<int64_t>& taken = pool_->cursors_[owner].taken[turn_];
        while (taken.load(std::memory_order_relaxed) < length) {
          const int64_t item = taken.fetch_add(1, std::memory_order_relaxed);
          if (item < length) work(begin + item);
        }
      }
      barrier();
    }

   private:
    friend class ThreadPool;
    Member(ThreadPool* pool, int index) : pool_(pool), index_(index) {}

    ThreadPool* pool_;
    int index_;
    int turn_ = 0;  // which of its two cursors the last share() used; the other is cleared for the next
  };

  static Result<std::unique_ptr<ThreadPool>> start(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(member) on every thread, and returns when all have finished.
  template <class Body>
  void run(const Body& body) {
    run([](const void* context, Member& member) { (*static_cast<const Body*>(context))(member); }, &body);
  }

 private:
  using Call = void (*)(const void* context, Member& member);

  // A counter that threads wait on.
  class alignas(64) Signal {
   public:
    uint32_t value() const { return value_.load(std::memory_order_acquire); }
    void advance();
    void wait_past(uint32_t seen);

   private:
    std::atomic<uint32_t> value_ = 0;
    std::atomic<int> sleepers_ = 0;
  };

  struct alignas(64) Cursor {
    std::array<std::atomic<int64_t>, 2> taken = {};
    std::atomic<int> cpu = -1;  // where its thread started the last region
  };

  explicit ThreadPool(int threads) : threads_(threads), cursors_(threads) {}
  void run(Call call, const void* context);
  void serve(int index);
  void spread(int index);
  void barrier();

  Signal started_;
  Signal released_;
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) int threads_;
  Call call_ = nullptr;  // nullptr tells the workers to leave
  const void* context_ = nullptr;
  Member caller_{this, 0};
  std::vector<Cursor> cursors_;
  std::vector<std::thread> workers_;
};

}  // namespace miser::base
