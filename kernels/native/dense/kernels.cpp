// Compiled once per instruction set and precision. TABLE names the result, ELEMENT is the maps' type and
// LANES the floats in a vector.
//
// Everything included here has internal linkage and uses no standard template. Otherwise the linker could
// keep the AVX-512 copy of a shared function for a processor that lacks it.
#include "kernels.h"

#include "conv1x1.h"
#include "conv3x3.h"
#include "pools.h"
#include "stem.h"

namespace endoshot::dense {

const Kernels<Element> TABLE = {stem,          stem_backward,
                                max_pool,      max_pool_backward,
                                conv1x1,       conv1x1_backward,
                                conv3x3,       conv3x3_backward,
                                mean_pool,     mean_pool_backward,
                                mean_pool,     mean_pool_backward,
                                norm_backward, spin};

}  // namespace endoshot::dense
