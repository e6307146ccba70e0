#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/text/jinja/limits.h"

namespace miser::text::jinja {

// The account of one rendering. While it lives, all work and all new values on this thread are charged to it, and it
// must outlive those values. Without one, as while parsing, nothing is charged.
class Budget {
 public:
  explicit Budget(const Allowance& allowance);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Owns `object` until the rendering ends.
  static void keep(std::shared_ptr<void> object);

 private:
  friend void spend(size_t steps);
  friend class Reservation;
  friend class StackLevel;

  Allowance allowance_;
  int64_t steps_ = 0;
  size_t memory_bytes_ = 0;
  int stack_levels_ = 0;
  std::vector<std::shared_ptr<void>> kept_;
};

void spend(size_t steps = 1);
inline void spend_bytes(size_t bytes) { spend(1 + bytes / 32); }

// The memory that one object holds.
class Reservation {
 public:
  explicit Reservation(size_t bytes = 0);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  void add(size_t bytes);

  // False for a constant of the parsed template, which threads share and none may change.
  bool belongs_to_rendering() const { return budget_ != nullptr; }

 private:
  Budget* budget_;
  size_t bytes_ = 0;
};

// One level of recursion, and one step. Needs a Budget.
class StackLevel {
 public:
  StackLevel();
  StackLevel(const StackLevel&) = delete;
  StackLevel& operator=(const StackLevel&) = delete;
  ~StackLevel() { --budget_.stack_levels_; }

 private:
  Budget& budget_;
};

}  // namespace miser::text::jinja
