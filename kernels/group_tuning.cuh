// Tuning numbers of the aggregating kernels. All were chosen on an H100.
#pragma once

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
