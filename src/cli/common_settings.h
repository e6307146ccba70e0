#pragma once

#include "core/base/settings.h"

// Settings that main.cc acts on, or that several commands share.
namespace miser::cli {

inline constexpr base::Setting kConfig{
    .name = "config",
    .unit = "FILE",
    .help = "A YAML file of settings. Flags and variables win over it.",
};

inline constexpr base::Setting kJson{
    .name = "json",
    .kind = base::Setting::Kind::toggle,
    .preset = "false",
    .help = "Print the result as one JSON document.",
};

inline constexpr base::Setting kSlo{
    .name = "slo",
    .unit = "SLO",
    .help = "The latency target: instant, voice, chat, or a list such as ttft.p95=600ms,itl.p99=80ms,errors=1%.",
};

inline constexpr base::Setting kShape{
    .name = "shape",
    .kind = base::Setting::Kind::list,
    .unit = "INPUT=SIZES",
    .help =
        "The shape of an ONNX model's made-up input, such as pixels=1x3x224x224. Without it, an open first dimension "
        "is 1 and any other 32.",
};

// Comes with kConfig, undeclared, to a command whose operand is MODEL. It has no flag: the operands stand for one.
inline constexpr base::Setting kModels{
    .name = "models",
    .kind = base::Setting::Kind::list,
    .unit = "MODEL",
    .help = "The models, when the command line names none. A command that takes one model uses the first.",
};

}  // namespace miser::cli
