#if defined(__x86_64__)
#define MISER_ISA avx512
#define MISER_LANES 16
#include "loop/shrink/kernels/table.h"
#endif
