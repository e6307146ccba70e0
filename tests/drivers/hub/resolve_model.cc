// resolve_model MODEL tokenizer|everything: prints the path that a command would load, without loading it.

#include "core/base/log.h"
#include "engine/hub/hub.h"

int main(int argc, char** argv) {
  using miser::hub::Need;
  if (argc != 3) return 2;
  const auto model =
      miser::hub::resolve(argv[1], std::string_view(argv[2]) == "tokenizer" ? Need::tokenizer : Need::everything);
  if (!model.ok()) {
    miser::base::log_line(model.error().message);
    return 1;
  }
  fmt::print("{}\n", model->path);
}
