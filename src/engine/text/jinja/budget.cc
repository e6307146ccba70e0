#include "engine/text/jinja/budget.h"

#include "core/base/check.h"
#include "engine/text/jinja/failure.h"

namespace miser::text::jinja {
namespace {

constexpr size_t kAllocationOverhead = 96;  // an object's header, its reference counts and the allocator's share

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget(const Allowance& allowance) : allowance_(allowance) {
  MISER_CHECK(current == nullptr);
  current = this;
}

Budget::~Budget() {
  kept_.clear();
  current = nullptr;
  MISER_CHECK(memory_bytes_ == 0);
}

void Budget::keep(std::shared_ptr<void> object) { current->kept_.push_back(std::move(object)); }

void spend(size_t steps) {
  Budget* budget = current;
  if (budget == nullptr) return;
  budget->steps_ += static_cast<int64_t>(steps);
  if (budget->steps_ > budget->allowance_.steps) exceed(budget->allowance_.steps, "steps");
}

Reservation::Reservation(size_t bytes) : budget_(current) { add(bytes + kAllocationOverhead); }

Reservation::~Reservation() {
  if (budget_ != nullptr) budget_->memory_bytes_ -= bytes_;
}

void Reservation::add(size_t bytes) {
  if (budget_ == nullptr) return;
  const size_t most = budget_->allowance_.memory_bytes;
  if (bytes > most - budget_->memory_bytes_) exceed(most, "bytes of memory");
  budget_->memory_bytes_ += bytes;
  bytes_ += bytes;
}

StackLevel::StackLevel() : budget_(*current) {
  spend();
  if (budget_.stack_levels_ == kMaxStackLevels) exceed(kMaxStackLevels, "levels of recursion");
  ++budget_.stack_levels_;
}

}  // namespace miser::text::jinja
