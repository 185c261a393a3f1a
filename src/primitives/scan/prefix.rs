//! Launches `kernels/scan/scan.cuh`.

use super::{Tiles, allocate_items, odd_share};
use crate::device::{Block, Buffer, Result, Stream};
use crate::primitives::tuning::tuned;
use crate::primitives::{RowCode, Rows};

const SCAN_THREADS: usize = tuned("SCAN_THREADS");
const SCAN_TILE_BYTES: usize = tuned("SCAN_TILE_BYTES");
const SCAN_ITEMS: usize = tuned("SCAN_ITEMS");

/// A scan's code.
pub(crate) struct Scan<'a> {
    /// Defines `Rows`, the value and the operation.
    pub source: &'a str,
    pub value: &'a str,
    pub value_bytes: usize,
    pub operator: &'a str,
    /// The most rows that a thread may load at a time.
    pub in_flight: usize,
}

impl Scan<'_> {
    fn items(&self) -> usize {
        odd_share(SCAN_TILE_BYTES, SCAN_THREADS, self.value_bytes, SCAN_ITEMS)
    }

    pub fn program(&self) -> String {
        let (
            Self {
                source,
                value,
                operator,
                ..
            },
            items,
        ) = (self, self.items());
        format!(
            "{source}\nnamespace scanning {{\ntypedef {value} Value;\ntypedef {operator} Op;\n\
             constexpr int ITEMS = {items}, IN_FLIGHT = {};\n}}\n#include \"scan.cuh\"\n",
            self.in_flight.min(items)
        )
    }
    /// A prefix for each row. If they are exclusive and there are any, the total follows them.
    pub fn run(&self, stream: &Stream, rows: &Rows, inclusive: bool) -> Result<Buffer> {
        let (count, bytes) = (rows.count(), self.value_bytes);
        let output = allocate_items(stream, count + usize::from(!inclusive), bytes)?;
        if count == 0 {
            return Ok(output);
        }
        let items = self.items();
        let block = Block {
            threads: SCAN_THREADS,
            shared_bytes: SCAN_THREADS * items * bytes,
        };
        let kernel = stream.module(&self.program())?.kernel(c"scan", block)?;
        let blocks = count.div_ceil(SCAN_THREADS * items);
        let tiles = Tiles::new(stream, Tiles::bytes(blocks, bytes))?;
        // SAFETY: there is a state for each block, and room for each prefix and the total.
        unsafe {
            stream.launch(
                &kernel,
                blocks,
                &[
                    rows.arguments(),
                    &count,
                    &tiles.states(),
                    &u32::from(inclusive),
                    &output.address(),
                ],
            )?;
        }
        Ok(output)
    }
}

/// For rows that give a `u64`: the sum before each row followed by the total, and that total.
pub(crate) fn exclusive_sum(stream: &Stream, code: &RowCode, rows: &Rows) -> Result<(Buffer, u64)> {
    const BYTES: usize = size_of::<u64>();
    if rows.count() == 0 {
        return Ok((stream.zeroed(BYTES)?, 0));
    }
    let offsets = with_sum(code, |scan| scan.run(stream, rows, false))?;
    let total = stream.download(&offsets, rows.count() * BYTES, 1)?[0];
    Ok((offsets, total))
}

pub(crate) fn exclusive_sum_source(code: &RowCode) -> String {
    with_sum(code, |scan| scan.program())
}

fn with_sum<T>(code: &RowCode, work: impl FnOnce(Scan) -> T) -> T {
    work(Scan {
        source: &format!("{}\n#include \"operators.cuh\"", code.source()),
        value: "u64",
        value_bytes: size_of::<u64>(),
        operator: "Sum<u64>",
        in_flight: code.rows_in_flight(),
    })
}
