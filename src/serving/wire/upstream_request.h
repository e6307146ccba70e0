#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/api/request.h"

namespace miser::wire {

// What an upstream is known to take beyond OpenAI's fields.
struct UpstreamDialect {
  enum class Kind { other, miser, vllm, llama, sglang };

  Kind kind = Kind::other;
  bool max_completion_tokens = false;  // in place of max_tokens

  static Kind kind_of(std::string_view owned_by);

  bool self_hosted() const { return kind != Kind::other; }
  bool salts() const { return kind == Kind::miser || kind == Kind::vllm; }
};

// Its newer models refuse max_tokens.
inline bool is_openai_host(std::string_view host) {
  return host.ends_with("api.openai.com") || host.ends_with(".openai.azure.com");
}

struct UpstreamRequest {
  std::string route;  // such as "/v1/chat/completions"
  std::string body;
  std::vector<std::string> warnings;  // what this upstream cannot do of it
};

// The request as its client sent it, but for what the policies have changed. A generation always asks for a stream.
UpstreamRequest upstream_request(const api::Request& request, const std::string& model, UpstreamDialect dialect,
                                 base::TimePoint now);

}  // namespace miser::wire
