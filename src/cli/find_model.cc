#include "cli/find_model.h"

#include "cli/progress_bar.h"

namespace miser::cli {

Result<hub::LocalModel> find_model(std::string_view model, hub::Need need) {
  ProgressBar bar;
  return hub::resolve(model, need, bar.callback());
}

}  // namespace miser::cli
