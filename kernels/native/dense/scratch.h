// A team's scratch memory. It keeps its blocks from call to call, so that a warm step allocates nothing.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "kernels.h"

namespace endoshot::dense {

class Scratch : public Team {
 public:
  virtual ~Scratch() = default;

  float* scratch(Index floats) override {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
#ifdef ENDOSHOT_SANITIZE
    block.size = -1;  // a block of the exact size, so that an overrun shows
#endif
    if (block.size < floats) block = {Memory(new (kAlignment) float[floats]), floats};
    return block.memory.get();
  }

  // For the next call, which may take all blocks again.
  Team& emptied() {
    used_ = 0;
    return *this;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* memory) const { operator delete[](memory, kAlignment); }
  };
  using Memory = std::unique_ptr<float[], Free>;
  struct Block {
    Memory memory;
    Index size = -1;
  };

  std::vector<Block> blocks_;
  size_t used_ = 0;
};

}  // namespace endoshot::dense
