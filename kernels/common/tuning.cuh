// Every tuning number, for the kernels and for the host code that launches them, which reads this
// file when it is built: keep to the form `constexpr int NAME = 123;`. They were chosen on an H100.
#pragma once

// The bytes of input that a thread loads before it uses the first, and the most rows they may be.
constexpr int BYTES_IN_FLIGHT = 64;
constexpr int ROWS_IN_FLIGHT = 8;

// The look-back: nanoseconds before a tile first reads its predecessors, and between later reads.
constexpr int LOOK_BACK_DELAY = 800;
constexpr int LOOK_BACK_PAUSE = 400;

// The scan: a block's threads, the most shared memory for its tile, and a thread's most values.
constexpr int SCAN_THREADS = 256;
constexpr int SCAN_TILE_BYTES = 47104;
constexpr int SCAN_ITEMS = 21;

// The scanning blocks that a multiprocessor should have registers for.
constexpr int SCAN_BLOCKS = 5;

// The threads of a block that stores, compacts, gathers or folds rows.
constexpr int ROW_THREADS = 256;

// The bytes of results that a thread may hold in registers.
constexpr int HELD_BYTES = 128;

// Sorting and the priority queue: a block's most threads, the most shared memory for its tile, and
// a thread's most items. Each item adds copies of the comparator, so one that is long has fewer.
constexpr int SORT_THREADS = 256;
constexpr int SORT_TILE_BYTES = 47104;
constexpr int SORT_ITEMS = 11;
constexpr int SORT_ITEMS_LONG_COMPARATOR = 3;

// The sorting blocks that a multiprocessor should have registers for.
constexpr int SORT_BLOCKS = 3;

// The radix sort: a block's threads, of which there are 256 at least, and a thread's keys; the
// blocks that a multiprocessor should have registers for; the nanoseconds between a look-back's
// reads; and the fewest keys for which it replaces the merge sort, which is not tuned.
constexpr int RADIX_THREADS = 384;
constexpr int RADIX_ITEMS = 16;
constexpr int RADIX_BLOCKS = 2;
constexpr int RADIX_PAUSE = 20;
constexpr int RADIX_FROM_KEYS = 65536;

// The blocks of a bulk push or pop, and the nanoseconds between tries for a lock.
constexpr int QUEUE_BLOCKS = 16;
constexpr int QUEUE_PAUSE = 50;

// Selection samples inputs of more rows than this, in up to so many groups of so many rows.
constexpr int SELECT_UNSAMPLED_ROWS = 4096;
constexpr int SAMPLE_GROUPS = 1024;
constexpr int SAMPLE_GROUP_ROWS = 128;

// The greatest k that the priority queue finishes. Sorting is as fast there, and faster beyond.
constexpr int SELECT_QUEUE_K = 1024;

// The most words of an entry that a description holds: 1 less than a multiple of 8.
constexpr int DESCRIBED_WORDS = 1015;

// The fixed kernels, whose numbers are not tuned. Grouping: a block's threads, and a thread's rows.
constexpr int FIXED_GROUP_THREADS = 1024;
constexpr int FIXED_GROUP_ITEMS = 4;
// Runs of equal keys: the rows that a thread numbers, and the threads and shared memory of a block
// that folds them.
constexpr int FIXED_RUN_ITEMS = 8;
constexpr int FIXED_RUN_THREADS = 512;
constexpr int FIXED_RUN_BYTES = 40960;
// The widest integer that a fold of ranges adds.
constexpr int FIXED_FOLD_WORDS = 4;
// Sorting: a thread's items, which is odd, and the most bytes of entries in a tile.
constexpr int FIXED_SORT_ITEMS = 5;
constexpr int FIXED_SORT_BYTES = 40960;

// The threads of a block of the scalar reduction.
constexpr int REDUCE_THREADS = 512;

// An input of fewer rows goes straight to the global table.
constexpr int SHARED_FROM_ROWS = 32768;
// The most rows that a thread of the shared-memory kernel has in flight.
constexpr int SHARED_ITEMS = 4;
// The most shared memory that a block's table takes.
constexpr int SHARED_TABLE_BYTES = 231424;
// The slots of a shared table's index for each key, where there is room, and its greatest load.
constexpr int SHARED_SLOTS_PER_KEY = 32;
constexpr int SHARED_LOAD_PERCENT = 65;
// The most copies of each value in a shared table.
constexpr int SHARED_COPIES = 256;
// A key that so many lanes of a warp have at once is kept in registers, if its value is this
// narrow.
constexpr int HOT_KEY_LANES = 7;
constexpr int HOT_KEY_WORDS = 6;
// A full shared table is worth flushing if it has taken this many rows for each key.
constexpr int SHARED_ROWS_PER_KEY = 8;

// The keys whose values a thread keeps to itself, a block's threads and the most rows that each has
// in flight, and the rows of other keys after which a thread gives up.
constexpr int FEW_KEYS = 4;
constexpr int FEW_KEYS_THREADS = 128;
constexpr int FEW_KEYS_ITEMS = 4;
constexpr int FEW_KEYS_STRAYS = 16;

// An input is partitioned only if it has this many rows for each multiprocessor.
constexpr int PARTITION_FROM_ROWS = 16384;
// The most parts that one pass makes of one.
constexpr int PARTITION_WAYS = 264;
// The most entries that a thread holds while it partitions.
constexpr int PARTITION_ITEMS = 8;
// How many blocks that aggregate a part should share a multiprocessor, and the load of their
// indexes that the later passes aim for.
constexpr int PARTS_AT_ONCE = 2;
constexpr int PART_LOAD_PERCENT = 20;

// The parts into which entries are split to leave the device.
constexpr int SPLIT_PARTS = 256;

// A join table's slots for each row: the most, while they take no more than so many bytes, and the
// least.
constexpr int JOIN_MOST_SLOTS = 4;
constexpr int JOIN_SPARSE_BYTES = 12582912;
constexpr int JOIN_LEAST_SLOTS = 2;
// A tiny table has four times the most, up to so many slots.
constexpr int JOIN_TINY_SLOTS = 16384;
// Rows are put in the order of their slots, if those take more bytes than this, and a thread holds
// so many rows meanwhile.
constexpr int JOIN_CLUSTER_FROM_BYTES = 67108864;
constexpr int JOIN_CLUSTER_ITEMS = 8;
// Slots get a bitmap of the keys if that takes at most so many bytes for each row.
constexpr int JOIN_BITMAP_ROW_BYTES = 32;
// Keys get an array if it takes at most so many bytes for each row, or so many in all.
constexpr int JOIN_DENSE_ROW_BYTES = 64;
constexpr int JOIN_DENSE_BYTES = 65536;

// The threads of a block that decodes a page of Parquet, and of one that inflates it.
constexpr int PAGE_THREADS = 256;
constexpr int INFLATE_THREADS = 512;
// Inflating: the stored bytes that a thread parses, an odd number of words so that threads keep to
// different banks, and the inflated bytes that it resolves at once.
constexpr int INFLATE_SEGMENT = 36;
constexpr int INFLATE_ITEMS = 16;
// Zstd, on an H200: the blocks whose entropy codes a warp decodes, and the most sequences between
// two refills of a stream; the sequences that a thread writes at once, and the frames that a
// multiprocessor should have registers for.
constexpr int ZSTD_TEAMS = 8;
constexpr int ZSTD_ROUND = 96;
constexpr int ZSTD_ITEMS = 4;
constexpr int ZSTD_FRAMES_AT_ONCE = 2;
// Decoding: the runs, or the strings and their bytes, that one thread finds for the whole block.
constexpr int PAGE_RUNS = 256;
constexpr int PAGE_STRINGS = 1024;
constexpr int PAGE_STRING_BYTES = 8192;
// The rows that a block stores in another encoding.
constexpr int RECODE_ROWS = 8192;

// `regexp_replace`: the threads of an automaton's state, and the places that each keeps. Two sets
// of those fit in the kilobyte of stack that the driver gives each thread anyway.
constexpr int REGEX_THREADS = 12;
constexpr int REGEX_SLOTS = 10;

// The interpreter: a block's threads, and the blocks that a multiprocessor should have registers
// for.
constexpr int INTERPRETER_THREADS = 64;
constexpr int INTERPRETER_BLOCKS = 12;
