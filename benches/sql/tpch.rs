//! Generates TPC-H tables in memory, on all cores.

use std::thread;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::MemTable;
use tpchgen::generators::*;
use tpchgen_arrow::*;

const BATCH_ROWS: usize = 8192;

/// The table `name` at scale factor `scale`, in `partitions` partitions.
pub fn table(name: &str, scale: f64, partitions: usize) -> Result<MemTable> {
    macro_rules! generate {
        ($arrow:ident, $rows:ident, $parts:expr) => {{
            let part = |part| {
                $arrow::new($rows::new(scale, part, $parts as i32)).with_batch_size(BATCH_ROWS)
            };
            let parts = in_parallel($parts, |number| part(number).collect());
            MemTable::try_new(part(1).schema().clone(), parts)
        }};
    }
    match name {
        "customer" => generate!(CustomerArrow, CustomerGenerator, partitions),
        "lineitem" => generate!(LineItemArrow, LineItemGenerator, partitions),
        "nation" => generate!(NationArrow, NationGenerator, 1),
        "orders" => generate!(OrderArrow, OrderGenerator, partitions),
        "part" => generate!(PartArrow, PartGenerator, partitions),
        "partsupp" => generate!(PartSuppArrow, PartSuppGenerator, partitions),
        "region" => generate!(RegionArrow, RegionGenerator, 1),
        "supplier" => generate!(SupplierArrow, SupplierGenerator, partitions),
        _ => plan_err!("TPC-H has no table {name}"),
    }
}

fn in_parallel(
    parts: usize,
    generate: impl Fn(i32) -> Vec<RecordBatch> + Sync,
) -> Vec<Vec<RecordBatch>> {
    thread::scope(|scope| {
        let generate = &generate;
        let threads: Vec<_> = (1..=parts as i32)
            .map(|part| scope.spawn(move || generate(part)))
            .collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|part| part.expect("tpchgen panicked")).collect()
    })
}
