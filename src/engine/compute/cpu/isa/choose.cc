#include "engine/compute/cpu/isa/choose.h"

#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace miser::compute {

#define MISER_DECLARE_ISA(isa)   \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
MISER_DECLARE_ISA(avx512)
MISER_DECLARE_ISA(avx_vnni)
MISER_DECLARE_ISA(avx2)
MISER_DECLARE_ISA(neon)
MISER_DECLARE_ISA(portable)

std::vector<Isa> built_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  // The builtin also asks whether the system saves the wide registers. Not every compiler's knows F16C and AVX-VNNI.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
  const bool avx_vnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  isas = {{"avx512", &avx512::kKernels, avx512},
          {"avx-vnni", &avx_vnni::kKernels, avx_vnni},
          {"avx2", &avx2::kKernels, avx2}};
#elif defined(__aarch64__)
  isas = {{"neon", &neon::kKernels, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0}};
#endif
  isas.push_back({"portable", &portable::kKernels, true});
  return isas;
}

Result<Isa> choose_isa(std::string_view name) {
  std::string usable;
  bool known = false;
  for (const Isa& isa : built_isas()) {
    if (isa.usable && (name == "auto" || name == isa.name)) return isa;
    if (isa.usable) usable += fmt::format(", {}", isa.name);
    known = known || name == isa.name;
  }
  return failure(ErrorKind::usage, "{} instruction set '{}'; choose from auto{}",
                 known ? "this CPU lacks the" : "there is no", name, usable);
}

}  // namespace miser::compute
