// What a fixed kernel knows of its entries: the role of each word. A generated kernel has a Group
// or an Order in its place, which `src/primitives/keys.rs` writes to give the same results.
#pragma once
#include "entry.cuh"
#include "text.cuh"

enum class Role : u8 {
  // The words of a key, or of a tuple, which ends where these do.
  BITS,
  TEXT,
  TEXT_DESCENDING,
  TEXT_TAIL,
  MOMENTS_REST,
  // A word of an integer that carries into the next.
  ADD_LOW,
  // Operations on one word.
  ADD,
  ADD_FLOAT,
  ADD_DIGIT,
  MAX_WORD,
  OR,
  XOR,
  // The first words of wider ones.
  TUPLE,
  MOMENTS,
  VAST_MOMENTS,
  COMOMENTS,
  VAST_COMOMENTS,
  END,
};

// The numbers of key and value words, of 32 bits each, and then the roles.
struct Description {
  static constexpr int WORDS = 1 + (DESCRIBED_WORDS + 1) / 8;
  u64 words[WORDS];
};

// Words that lie `stride` apart. Entries that lie word by word have neighbouring rows side by side.
struct Strided {
  const u64* first;
  u64 stride;

  INLINE u64 operator[](int word) const { return first[word * (u32)stride]; }
  INLINE Strided operator+(int words) const { return {first + words * (u32)stride, stride}; }
  INLINE Strided row(u32 number) const { return {first + number, stride}; }
};

// The block's own copy of the description. It takes the place of a Group.
struct Described {
  static INLINE u64* held() {
    __shared__ Description description;
    return description.words;
  }

  // The whole block calls it, before anything else.
  static INLINE void as(const Description& given) {
    for (int i = threadIdx.x; i < Description::WORDS; i += blockDim.x) held()[i] = given.words[i];
    __syncthreads();
  }

  static INLINE int key_words() { return (u32)held()[0]; }
  static INLINE int value_words() { return held()[0] >> 32; }
  static INLINE int words() { return key_words() + value_words(); }
  static INLINE Role role(int word) { return (Role)((const u8*)(held() + 1))[word]; }
  static INLINE bool is_in_tuple(int word) { return role(word) <= Role::TEXT_TAIL; }

  // These have many callers, each of which would take a copy.
  static __device__ __noinline__ u64 hash_text(sql::Text text) { return sql::hash(text); }
  static __device__ __noinline__ bool same_text(sql::Text a, sql::Text b) {
    return sql::equal(a, b);
  }
  static __device__ __noinline__ int compare_text(sql::Text a, sql::Text b) {
    return sql::compare(a, b);
  }

  static INLINE u64 hash(Strided key) {
    u64 hash = 0;
#pragma unroll 1
    for (int i = 0; is_in_tuple(i); i++) {
      u64 part = key[i];
      if (role(i) == Role::TEXT_TAIL) continue;
      if (role(i) != Role::BITS) part = hash_text({part, key[i + 1]});
      hash = hash_step(hash, part);
    }
    return hash;
  }

  template <class Words>
  static INLINE bool equal(Words a, Strided b) {
#pragma unroll 1
    for (int i = 0; i < key_words(); i++) {
      // Equal texts have equal heads.
      const u64 x = a[i], y = b[i];
      if (x == y) continue;
      if (role(i) != Role::TEXT_TAIL || !same_text({b[i - 1], x}, {b[i - 1], y})) return false;
    }
    return true;
  }

  // Orders two tuples whose roles start at `first`, as `sql::compare` orders texts. It follows a
  // view of `a` only if `is_whole()` once that is loaded, and else gives 0.
  template <class A, class B, class IsWhole>
  static INLINE int compare(A a, B b, int first, IsWhole is_whole) {
#pragma unroll 1
    for (int i = 0; is_in_tuple(first + i); i++) {
      const Role kind = role(first + i);
      const u64 x = a[i], y = b[i];
      if (kind == Role::BITS) {
        if (x != y) return x < y ? -1 : 1;
        continue;
      }
      const sql::Text text = {x, a[++i]};
      if (!is_whole()) return 0;
      const int order = compare_text(text, {y, b[i]});
      if (order) return kind == Role::TEXT ? order : -order;
    }
    return 0;
  }

  template <class A, class B>
  static INLINE bool less(A a, B b, int first = 0) {
    return compare(a, b, first, [] { return true; }) < 0;
  }
};
