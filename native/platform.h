// Everything that depends on the operating system or asks the CPU what it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/interface.h"

namespace qdiff {

// The kernels that this CPU can run, best last.
std::vector<const Kernels*> usable_kernels();

// Zeroed, page-aligned memory, which takes room only where it is touched. It asks for huge pages,
// which stream faster.
class Memory {
 public:
  // `sparse` memory may never all be touched, so the system need not have room for it. Windows
  // insists on room in its page file.
  explicit Memory(size_t bytes, bool sparse = false);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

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

// A thread with room for the kernels' stack frames, which std::thread cannot ask for and the
// defaults of musl and macOS lack. It is joined when it is destroyed.
class Thread {
 public:
  explicit Thread(std::function<void()> body);
  ~Thread();
  Thread(const Thread&) = delete;

 private:
  struct Handle;

  std::function<void()> body_;
  std::unique_ptr<Handle> handle_;
};

// Tells the core that this is a waiting loop.
void relax();

int process_id();

}  // namespace qdiff
