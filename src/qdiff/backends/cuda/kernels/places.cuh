// A step's sequences. They come from memory (see tables.py), so one CUDA graph serves any mix.
#pragma once

#include "hardware.cuh"

template <class T>
DEVICE T* global(u8* address) {
  __builtin_assume(__isGlobal(address));
  return (T*)address;
}

// A token's sequence and position.
struct Place {
  u8* const* pages;
  u8* scratch;  // For each of its pages, in a step of single tokens.
  u8* state;    // Its recurrent states.
  u32 position;
  u32 left;  // The tokens of its sequence in this step, from it on.

  // A step is padded to one of a few sizes, with tokens that must touch no state.
  DEVICE bool pads() const { return left == 0; }
};

DEVICE bool starts_sequence(const Place* places, u32 token) {
  return !places[token].pads() && (token == 0 || places[token - 1].left == 1);
}

// Neighbouring tokens of one sequence.
struct Run {
  u32 first, tokens;
};
