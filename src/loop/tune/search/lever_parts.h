#pragma once

#include <span>

#include "loop/tune/search/levers.h"

// What the files of levers share.
namespace miser::tune {

constexpr unsigned bit_of(isolate::Cause cause) { return 1U << static_cast<unsigned>(cause); }

inline constexpr unsigned kPrefill = bit_of(isolate::Cause::prefill);
inline constexpr unsigned kDecode = bit_of(isolate::Cause::decode);
// Refusals are a queue that is not allowed.
inline constexpr unsigned kQueue = bit_of(isolate::Cause::queue) | bit_of(isolate::Cause::errors);
inline constexpr unsigned kBatching = bit_of(isolate::Cause::batching);
inline constexpr unsigned kCold = bit_of(isolate::Cause::cold_start);

struct Lever {
  std::string_view id;
  Levers::Kind kind;
  unsigned causes;
  Ladder (*ladder)(const Levers::Facts&, const Config&);
  std::string_view needs;  // a setting that tells the kinds of server that have it
};

inline Change setting(std::string name, const auto& value, std::string effect) {
  return {.values = {{std::move(name), {fmt::format("{}", value)}}}, .effect = std::move(effect)};
}

// Of a gateway and of an ONNX model. No simulator weeds these out, so each offers itself only where it may help.
std::span<const Lever> unsimulated_levers();

}  // namespace miser::tune
