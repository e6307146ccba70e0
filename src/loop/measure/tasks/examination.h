#pragma once

#include "core/run/evaluation.h"
#include "loop/measure/client/client.h"
#include "loop/measure/tasks/task_set.h"
#include "loop/measure/watcher.h"

namespace miser::measure {

// Asks every task, `concurrency` at a time and on this thread, and scores the replies. A request that is refused as
// one too many is sent again. If the watcher stops it, it returns what it has, which may be nothing. An endpoint that
// answers nothing, or stops answering, is an error; so is a reply that cannot be scored.
Result<run::Answers> examine(Client& client, const TaskSet& tasks, int concurrency, const Watcher& watcher = {});

}  // namespace miser::measure
