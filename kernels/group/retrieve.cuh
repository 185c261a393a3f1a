// Turns entries back into plain keys and values. The program defines Key, Value and Group.
#pragma once
#include "element_group.cuh"

extern "C" __global__ void retrieve(const Entry<Group>* entries, u64 count, Key* keys,
                                    Value* values) {
  for (u64 i = grid_thread(); i < count; i += grid_threads()) {
    if (Group::KEY_WORDS > 0) keys[i] = from_words<Key>(entries[i].key());
    values[i] = Group::decode(entries[i].value());
  }
}
