#pragma once

#include "core/base/settings.h"
#include "loop/loadtest/flags.h"

// The settings with which `miser tune` loads an application.
namespace miser::tune {

inline constexpr Setting kApplication{
    .name = "application",
    .type = takes::text("URL"),
    .help = "Send the load to this endpoint of your application, whose model calls come back to --port."};
inline constexpr Setting kModelPort{
    .name = "port",
    .type = takes::integer("PORT", 1, 65'535),
    .help = "The port of 127.0.0.1 at which the application calls its model. Without it, that of --config, or 8080."};
inline constexpr Setting kApplicationModel{
    .name = "application-model",
    .type = takes::text("NAME"),
    .help = "The model to ask the application for. Without it, the one that it lists, if any."};
inline constexpr Setting kApplicationKeyVariable{
    .name = "application-key-variable",
    .type = takes::text("NAME"),
    .help = "An environment variable that holds the application's bearer token."};

// Those that have no use without kApplication.
inline SettingList application_settings() {
  return {&kModelPort,         &kApplicationModel,       &kApplicationKeyVariable,
          &loadtest::kHeader,  &loadtest::kBodyTemplate, &loadtest::kTextPointer,
          &loadtest::kNoStream};
}

}  // namespace miser::tune
