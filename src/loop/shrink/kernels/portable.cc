#define MISER_ISA portable
#define MISER_LANES 4
#include "loop/shrink/kernels/table.h"
