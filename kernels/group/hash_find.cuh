// Looks keys up in a hash map of plain keys and values.
// The program defines Key, Value and Group.
#pragma once
#include "element_group.cuh"
#include "hash_table.cuh"

// A key that is absent gets the operator's identity.
extern "C" __global__ void find_keys(GlobalTable<Group> table, const Key* keys, u64 count,
                                     Value* values, u8* found) {
  for (u64 i = grid_thread(); i < count; i += grid_threads()) {
    Entry<Group> entry = {};
    to_words(keys[i], entry.key());
    auto at = table.search(entry.key());
    bool present = table.find(entry.key(), at);
    if (present) load_words<Group::VALUE_WORDS>(table.value(at.id()), entry.value());
    values[i] = Group::decode(entry.value());
    found[i] = present;
  }
}
