// The memory of a pool: pages of the KV cache, or recurrent states.
#pragma once

#include <memory>
#include <vector>

#include "platform.h"

namespace qdiff {

// Numbered blocks of one size, each cut into the same parts: one for each layer, say.
class Blocks {
 public:
  explicit Blocks(const std::vector<size_t>& part_bytes);
  Blocks(const Blocks&) = delete;

  void reserve(size_t count);
  void copy(size_t source, size_t target);
  uint8_t* block(size_t index) const { return blocks_.at(index); }
  // Where a part starts in a block. It must have room for `bytes`.
  size_t offset(size_t part, size_t bytes) const;

 private:
  std::vector<size_t> offsets_;
  std::vector<std::unique_ptr<Memory>> slabs_;
  std::vector<uint8_t*> blocks_;
};

}  // namespace qdiff
