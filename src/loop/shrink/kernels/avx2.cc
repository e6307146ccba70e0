#if defined(__x86_64__)
#define MISER_ISA avx2
#define MISER_LANES 8
#include "loop/shrink/kernels/table.h"
#endif
