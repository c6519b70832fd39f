// Compiled once per instruction set and precision, under the rules of dense/kernels.cpp. With INT8, the linear
// layers multiply bytes, and attention stays in fp32.
#include "kernels.h"

#include "attention.h"
#include "linear.h"

namespace endoshot::vit {

const Kernels TABLE = {kPanel, kWeightWords, kNarrowSum, kLevels, linear, attention};

}  // namespace endoshot::vit
