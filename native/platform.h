// Everything that depends on the operating system or asks the CPU what it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/interface.h"

namespace qdiff {

// The kernels that this CPU can run, best last.
std::vector<const Kernels*> usable_kernels();

// Zeroed, page-aligned memory, which takes room only where it is touched. It asks for huge pages,
// which stream faster.
class Pages {
 public:
  explicit Pages(size_t bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  uint8_t* data() const { return data_; }

 private:
  uint8_t* data_;
  size_t bytes_;
};

// Sets IEEE's default rounding and subnormals while it lives. Other libraries in the process may
// have changed them.
class DefaultFloats {
 public:
  DefaultFloats();
  ~DefaultFloats();

 private:
  uint64_t saved_;
};

// Tells the core that this is a waiting loop.
void relax();

int process_id();

}  // namespace qdiff
