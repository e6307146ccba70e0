#include "engine/hub/model_name.h"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "engine/hub/environment.h"
#include "engine/hub/selection.h"

namespace miser::hub {
namespace {

namespace fs = std::filesystem;

bool is_repository_part(std::string_view part) {
  constexpr size_t kLongest = 96;
  const auto is_word = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  return !part.empty() && part.size() <= kLongest && is_word(part.front()) && is_word(part.back()) &&
         std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; }) &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos;
}

bool is_repository(std::string_view text) {
  const size_t slash = text.find('/');
  return slash != std::string_view::npos && is_repository_part(text.substr(0, slash)) &&
         is_repository_part(text.substr(slash + 1)) && !text.ends_with(".git");
}

bool names_model_file(std::string_view text) {
  return text.ends_with(".gguf") || text.ends_with(".onnx") || text.ends_with(".safetensors");
}

// A link's own name counts, not its target's: those of the cache point at hashes.
std::string name_of(const std::string& path) {
  std::error_code error;
  fs::path whole = fs::absolute(path, error).lexically_normal();
  if (!whole.has_filename()) whole = whole.parent_path();
  if (fs::is_directory(whole, error)) return whole.filename().string();
  return whole.extension() == ".gguf" ? gguf_stem(whole.filename().string()) : whole.stem().string();
}

Result<ModelName> parse_source(const std::string& text) {
  const std::string path = expand_home(text);
  std::error_code error;
  if (fs::exists(fs::status(path, error))) return ModelName{.name = name_of(path), .path = path};

  const size_t colon = text.find(':');
  const std::string repository = text.substr(0, colon);
  if (is_repository(repository) && colon != std::string::npos) {
    if (colon + 1 == text.size())
      return failure(ErrorKind::usage, "{} needs a quantisation after the colon, such as Q8_0", text);
    return ModelName{.name = repository, .repository = repository, .tag = text.substr(colon + 1)};
  }
  if (is_repository(text) && !names_model_file(text)) return ModelName{.name = text, .repository = text};

  const bool is_path = names_model_file(text) || text.find_first_of("/.~") == 0;
  if (is_path && text.find("://") == std::string::npos) {
    return failure(ErrorKind::not_found, "cannot open {}: {}", path, error.message());
  }
  return failure(ErrorKind::not_found,
                 "\"{}\" is no file or folder, and no Hugging Face repository of the form org/name", text);
}

}  // namespace

Result<ModelName> parse_model_name(std::string_view model) {
  const size_t equals = model.find('=');
  std::error_code error;
  if (equals == std::string_view::npos || fs::exists(expand_home(std::string(model)), error)) {
    return parse_source(std::string(model));
  }
  if (equals == 0 || equals + 1 == model.size()) {
    return failure(ErrorKind::usage, "\"{}\" must have the form alias=MODEL", model);
  }
  // An alias may look like a repository, but not like a path.
  if (model.find_first_of("/.~") == 0) return parse_source(std::string(model));
  MISER_ASSIGN(ModelName parsed, parse_source(std::string(model.substr(equals + 1))));
  parsed.name = model.substr(0, equals);
  return parsed;
}

}  // namespace miser::hub
