#include "blocks.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace qdiff {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kLeastSlabBytes = 8 << 20;  // So that most of a slab lies in huge pages.

}  // namespace

Blocks::Blocks(const std::vector<size_t>& part_bytes) : offsets_{0} {
  for (size_t bytes : part_bytes) {
    offsets_.push_back(offsets_.back() + (bytes + kAlignment - 1) / kAlignment * kAlignment);
  }
}

// A slab takes memory only where it is written, so it may be larger than what is asked for.
void Blocks::reserve(size_t count) {
  const size_t held = blocks_.size(), bytes = offsets_.back();
  if (count <= held) return;
  const size_t more = std::max({count - held, held / 4, bytes ? kLeastSlabBytes / bytes : 0});
  slabs_.push_back(std::make_unique<Memory>(more * bytes, true));
  for (size_t i = 0; i < more; i++) blocks_.push_back(slabs_.back()->data() + i * bytes);
}

void Blocks::copy(size_t source, size_t target) {
  std::memmove(block(target), block(source), offsets_.back());
}

size_t Blocks::offset(size_t part, size_t bytes) const {
  if (part + 1 >= offsets_.size() || offsets_[part] + bytes > offsets_[part + 1]) {
    throw std::invalid_argument("the pool is another graph's");
  }
  return offsets_[part];
}

}  // namespace qdiff
