// Splits rows of CSV into fields, and reads those that a query wants into plain columns. A thread
// takes a row. It accepts only the forms on which all readers agree, and else sets a flag.
#pragma once
#include "numerals.cuh"
#include "rows.cuh"
#include "utf8.cuh"
#include "words.cuh"

// One for each field of a row.
struct Field {
  enum : u64 { UNREAD, TEXT, BOOLEAN, EXACT, FLOAT, DATE, TIMESTAMP, ALWAYS_NULL };

  u64 form;
  u8* values;
  bool* valid;
  u64 bytes;
  // An exact number's digits after the point, or the nanoseconds in a timestamp's unit.
  u64 scale;
  // The bounds of an exact number.
  u64 least[2], greatest[2];
};

struct Table {
  const u32* starts;
  // The rows that start in the text. Those from `first` to `end` are read, and earlier ones
  // checked.
  u64 count, first, end;
  const Field* fields;
  u64 width, most_row_bytes;
  // The words that stand for a null in a column that is not text, in upper case.
  const u64* missing;
  u64 missing_count;
  // Whether it has failed, where the last row that is read and the last of all start, and whether
  // each field has a null.
  u32* status;
};

// The bytes of a text of up to 8, in upper case, or else 0.
INLINE u64 upper_word(sql::Text text) {
  u64 word = 0;
  for (u32 at = 0; at < text.length() && text.length() <= 8; at++) {
    const u64 byte = text.byte(at);
    if (byte == 0) return 0;
    word |= (byte - 'a' < 26 ? byte - 32 : byte) << 8 * at;
  }
  return word;
}

// The bits of the value that `text` spells, if it does.
BULKY bool read_value(const Field& field, sql::Text text, i128& value) {
  if (field.form == Field::EXACT) {
    const sql::Numeral numeral = sql::read_numeral(text, 19, 32);
    const i128 least = sql::from_words(field.least[0], field.least[1]);
    if (!numeral.is_plain || numeral.scale > field.scale) return false;
    value = (u128)numeral.digits * sql::power_of_ten<u64>(field.scale - numeral.scale);
    if (numeral.is_negative) value = -value;
    return value >= least && value <= sql::from_words(field.greatest[0], field.greatest[1]) &&
           !(numeral.is_negative && least == 0);
  }
  if (field.form == Field::FLOAT) {
    const f64 number = sql::read_float(text, field.bytes == 4);
    value = field.bytes == 4 ? bit_cast<u32>((f32)number) : bit_cast<u64>(number);
    return number == number && (field.bytes == 8 || (number < 1e38 && number > -1e38));
  }
  if (field.form == Field::DATE) {
    const sql::Day date = sql::read_date(text);
    value = date.day;
    return date.exists;
  }
  if (field.form == Field::TIMESTAMP) {
    const i128 time = sql::read_timestamp(text);
    const u32 nanoseconds = time >> 64, unit = field.scale;
    value = (i128)(i64)time * (1000000000 / unit) + nanoseconds / unit;
    return time >> 96 && nanoseconds % unit == 0 && value == (i64)value;
  }
  const u64 word = upper_word(text);
  value = word == 0x45555254;
  return field.form == Field::BOOLEAN && (value || word == 0x45534c4146);
}

INLINE bool store_field(const Table& table, u32 index, u64 row, sql::Text text) {
  const Field& field = table.fields[index];
  i128 value = sql::from_words(text.head, text.tail);
  bool is_valid = text.length() > 0;
  if (is_valid && field.form != Field::TEXT && !read_value(field, text, value)) {
    const u64 word = upper_word(text);
    for (u32 at = 0; at < table.missing_count; at++) is_valid &= word != table.missing[at];
    if (is_valid) return false;
    value = 0;
  }
  store_word(field.values, row, field.bytes, value);
  if (field.bytes > 8) store_word(field.values, row, field.bytes, value >> 64, 1);
  field.valid[row] = is_valid;
  if (!is_valid) table.status[3 + index] = true;
  return true;
}

// Leaves one quote of each pair, and gives the new end.
INLINE u32 undouble(const Csv& csv, u32 start, u32 end) {
  u32 to = start;
  for (u32 at = start; at < end; at += 1 + (csv.bytes[to++] == csv.quote)) {
    csv.bytes[to] = csv.bytes[at];
  }
  return to;
}

INLINE bool read_row(const Csv& csv, const Table& table, u64 row) {
  const sql::Text all = {csv.size + 16, (u64)csv.bytes};
  const u32 limit = row + 1 < table.count ? table.starts[row + 1] : csv.size;
  u32 at = table.starts[row];
  if (limit - at > table.most_row_bytes || !is_utf8(csv.bytes + at, limit - at)) return false;
  const auto byte = [&]() -> u32 { return at < limit ? csv.bytes[at] : '\n'; };
  // Goes to the next quote, or outside quotes, to the field's end if that comes first.
  const auto advance = [&](bool is_quoted) {
    for (u64 found = 0; !found && at < limit; at = lesser(at, limit)) {
      const u64 word = all.word(at);
      found = bytes_like(word, csv.quote);
      if (!is_quoted) found |= bytes_like(word, csv.delimiter) | line_ends(word);
      at += found ? __ffsll(found) / 8 - 1 : 8;
    }
  };
  // Readers differ on a row of only spaces and delimiters.
  bool has_value = false, has_space = false;
  for (u32 index = 0; index < table.width; index++, at++) {
    const bool is_quoted = byte() == csv.quote;
    const u32 start = at + is_quoted;
    bool has_pairs = false;
    for (at = start; advance(is_quoted), is_quoted; at++, has_pairs = true) {
      if (at++ == limit) return false;
      if (byte() != csv.quote) break;
    }
    u32 end = at - is_quoted;
    if (index + 1 < table.width ? byte() != csv.delimiter : !line_ends(byte())) return false;
    for (u32 next = start; next < end && !has_value; next++) {
      has_value = csv.bytes[next] > ' ', has_space = true;
    }
    if (row < table.first || table.fields[index].form == Field::UNREAD) continue;
    if (has_pairs) end = undouble(csv, start, end);
    if (!store_field(table, index, row - table.first, sql::slice(all, start, end))) return false;
  }
  return has_value || !has_space;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) read_rows(Csv csv, Table table) {
  if (grid_thread() == 0) {
    table.status[1] = table.starts[table.end - 1], table.status[2] = table.starts[table.count - 1];
  }
  for (u64 row = grid_thread(); row < table.end; row += grid_threads()) {
    if (!read_row(csv, table, row)) table.status[0] = true;
  }
}
