#pragma once

// For tests. Including this, in one file of a program, replaces the allocator of the whole program by one that counts.

#include <atomic>
#include <cstdlib>
#include <new>

namespace miser::base {
inline std::atomic<size_t> allocated_bytes = 0;  // by every thread
}

[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  miser::base::allocated_bytes += bytes;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }
