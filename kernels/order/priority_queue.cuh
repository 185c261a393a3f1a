// A priority queue that many blocks use at once (after arXiv 1906.06504). The source is as for
// block_sort.cuh, and the queue works in the block's tile.
//
// It is a binary heap whose nodes are sorted runs of NODE items, none greater than any item of a
// child. Items that do not fill a node wait in a sorted buffer, under the root's lock. Pushes and
// pops both go down from the root, and lock a child before they unlock its parent. So they follow
// each other through the heap, cannot deadlock, and take effect in the order they got the root.
#pragma once
#include "block_sort.cuh"

namespace sorting {

// These have many callers, and one copy of each keeps the queue quick to compile.
__device__ __noinline__ void copy_run(Item* to, const Item* from, int count) {
  copy(to, from, count);
}

__device__ __noinline__ void merge_runs(int begin, int middle, int end, int first) {
  merge(begin, middle, end, first);
}

INLINE void merge_tile(int middle, int end) { merge_runs(0, middle, end, threadIdx.x * ITEMS); }

// It starts as zeros, and is followed by a lock for each node and for each child of one.
struct QueueState {
  u64 nodes, buffered, popped;
};

// A view of the queue. Every thread of a block makes each call, with the same arguments.
class Queue {
 public:
  typedef sorting::Item Item;

  // The most items that one call takes or gives.
  static constexpr int NODE = THREADS * ITEMS / 2;

  // Adds `count` items. If there is no room for them all, it adds none and returns false.
  INLINE bool push(const Item* items, int count) const { return push_least(items, count, count); }

  // Adds the least `keep` of `count` items, where `count` may be up to 2 * NODE.
  INLINE bool push_least(const Item* items, int count, int keep) const {
    __syncthreads();
    copy_run(tile(), items, count);
    sort<merge_runs>(count);
    return push_tile(keep);
  }

  // Moves the least `count` items, or all if there are fewer, to `items`. Returns how many.
  INLINE int pop(Item* items, int count) const {
    return pop_to([=](u64) { return items; }, count);
  }

  // As `pop`, to the address that `place` gives for the number of items popped before.
  template <class Place>
  INLINE int pop_to(Place place, int count) const {
    QueueState seen;
    int front = lock_front(seen);
    count = lesser(count, front);
    copy_run(place(seen.popped), tile(), count);
    seen.popped += count;
    refill_root(seen, count, front);
    return count;
  }

  // As `pop`, but leaves the items in the queue.
  INLINE int top(Item* items, int count) const {
    QueueState seen;
    count = lesser(count, lock_front(seen));
    copy_run(items, tile(), count);
    unlock(ROOT, FILLED);
    return count;
  }

 private:
  static constexpr u64 BUFFER = 0, ROOT = 1;
  static constexpr u32 EMPTY = 0, LOCKED = 1, FILLED = 2;

  QueueState* state;
  Item* runs;
  u64 capacity;

  INLINE Item* node(u64 at) const { return runs + at * NODE; }
  INLINE u32* lock_of(u64 at) const { return (u32*)(state + 1) + at; }

  // Returns whether the node holds items. The root's flag means nothing: `nodes` tells.
  INLINE bool lock(u64 at) const {
    u32 flags = EMPTY;
    if (threadIdx.x == 0) {
      while ((flags = atomicOr(lock_of(at), LOCKED)) & LOCKED) __nanosleep(QUEUE_PAUSE);
      __threadfence();
    }
    return __syncthreads_or(flags & FILLED);
  }

  INLINE void unlock(u64 at, u32 flags) const {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicExch(lock_of(at), flags);
    }
  }

  INLINE QueueState lock_root() const {
    lock(ROOT);
    return {peek(&state->nodes), peek(&state->buffered), peek(&state->popped)};
  }

  // Locks the root, and merges it with the buffer in the tile. Returns how many items they have.
  INLINE int lock_front(QueueState& seen) const {
    seen = lock_root();
    int buffered = seen.buffered, in_root = seen.nodes > 0 ? NODE : 0;
    copy_run(tile(), node(BUFFER), buffered);
    copy_run(tile() + buffered, node(ROOT), in_root);
    merge_tile(buffered, buffered + in_root);
    return buffered + in_root;
  }

  // Adds the sorted `count` items at the start of the tile.
  INLINE bool push_tile(int count) const {
    QueueState seen = lock_root();
    if (seen.nodes * NODE + seen.buffered + count > capacity) {
      unlock(ROOT, FILLED);
      return false;
    }
    int total = count + seen.buffered, carried = total < NODE ? 0 : NODE;
    copy_run(tile() + count, node(BUFFER), seen.buffered);
    merge_tile(count, total);
    copy_run(node(BUFFER), tile() + carried, total - carried);
    if (threadIdx.x == 0) *state = {seen.nodes + (carried > 0), (u64)total - carried, seen.popped};
    unlock(carried ? carry_down(seen.nodes + 1) : ROOT, FILLED);
    return true;
  }

  // Takes the tile's first NODE items from the root to a new last node, leaving the lesser items in
  // each node on the way. Returns that node, locked.
  INLINE u64 carry_down(u64 target) const {
    int carried = 0;
    __syncthreads();
    for (int depth = 63 - __clzll(target); depth > 0; depth--) {
      u64 at = target >> depth;
      copy_run(tile() + NODE - carried, node(at), NODE);
      merge_tile(NODE, 2 * NODE);
      copy_run(node(at), tile(), NODE);
      carried = NODE;
      lock(target >> (depth - 1));
      unlock(at, FILLED);
    }
    copy_run(node(target), tile() + carried, NODE);
    return target;
  }

  // Puts the tile's items [begin, end) back as the root and the buffer. If they do not fill the
  // root, the last node takes its place.
  INLINE void refill_root(QueueState seen, int begin, int end) const {
    int in_root = end - begin < NODE ? 0 : NODE;
    seen.buffered = end - begin - in_root;
    copy_run(node(ROOT), tile() + begin, in_root);
    copy_run(node(BUFFER), tile() + begin + in_root, seen.buffered);
    u64 last = in_root == 0 && seen.nodes > 0 ? seen.nodes-- : 0;
    if (last > ROOT) {
      // The push that fills it may still be on its way down.
      while (!lock(last)) {
        unlock(last, EMPTY);
        __nanosleep(QUEUE_PAUSE);
      }
      copy_run(node(ROOT), node(last), NODE);
      unlock(last, EMPTY);
    }
    if (threadIdx.x == 0) *state = seen;
    unlock(seen.nodes > ROOT ? sift_down() : ROOT, FILLED);
  }

  // Restores the order below the root. Returns the node where it ends, locked.
  INLINE u64 sift_down() const {
    for (u64 at = ROOT;;) {
      u64 next = 2 * at, other = next + 1;
      if (!lock(next)) {
        unlock(next, EMPTY);
        return at;
      }
      copy_run(tile(), node(next), NODE);
      bool both = lock(other);
      if (both) {
        // The greater half goes to the child with the greatest item, whose subtree stays in order.
        bool swap = Comparator::less(node(other)[NODE - 1], tile()[NODE - 1]);
        copy_run(tile() + NODE, node(other), NODE);
        merge_tile(NODE, 2 * NODE);
        next += swap;
        other -= swap;
        copy_run(node(other), tile() + NODE, NODE);
      }
      unlock(other, both ? FILLED : EMPTY);
      copy_run(tile() + NODE, node(at), NODE);
      merge_tile(NODE, 2 * NODE);
      copy_run(node(at), tile(), NODE);
      unlock(at, FILLED);
      copy_run(node(next), tile() + NODE, NODE);
      at = next;
    }
  }
};

}  // namespace sorting
