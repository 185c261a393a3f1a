//! The tests that need more than SQL text: plans, metrics, the Rust API and child processes.

mod back_ends;
mod bad_input;
mod band_joins;
mod cache;
mod cases;
mod child;
mod collected;
mod cost;
mod csv;
mod explain;
mod expressions;
mod fallback;
mod faults;
mod fused;
mod handover;
mod joins;
mod kept;
mod memory;
mod merge_joins;
mod modes;
mod neighbours;
mod nested;
mod oracle;
mod page_index;
mod parquet;
mod pins;
mod prices;
mod process;
mod projected;
mod reads;
mod repeatable;
mod repins;
mod reuse;
mod scans;
mod seam;
mod shapes;
mod sharing;
mod sieves;
mod size;
mod sorted;
mod sorts;
mod spills;
mod split_joins;
mod stages;
mod starting;
mod steered;
mod strategies;
mod streams;
mod supported;
mod text_files;
mod tiers;
mod versions;
mod volatile;
mod windows;
mod writes;

use sqllogictest::harness::Trial;

pub use bad_input::probe;
pub use faults::in_child as inject_faults;
pub use process::exit_during_a_compile;

/// A small table, whose answers can be worked out by hand.
const SMALL: &str = "CREATE TABLE t AS SELECT value % 3 AS k, value AS v FROM range(100)";
const SUMS: &str = "SELECT k, sum(v) FROM t GROUP BY k";
const SMALL_SUMS: [&str; 3] = ["0 1683", "1 1617", "2 1650"];

/// `t` with `rows` rows: `k` has `keys` values, and `v` is unique, and in no order.
fn table(rows: usize, keys: usize) -> String {
    format!(
        "CREATE OR REPLACE TABLE t AS SELECT value * 7919 % {keys} * 1000003 AS k, \
         value * 48271 % 2147483647 * 16807 % 2147483647 AS v FROM range({rows})"
    )
}

/// Runs a test that needs a process of its own.
pub async fn in_child(module: &str, test: &str) -> crate::harness::Result {
    match module {
        "back_ends" => back_ends::in_child(test).await,
        "cache" => cache::in_child(test).await,
        "text_files" => text_files::in_child(test).await,
        "kept" => kept::in_child(test).await,
        "reads" => reads::in_child(test).await,
        "sieves" => sieves::in_child(test).await,
        "tiers" => tiers::in_child(test).await,
        "starting" => starting::in_child(test).await,
        _ => Err("there is no such module".into()),
    }
}

pub fn trials() -> Vec<Trial> {
    let modules = [
        back_ends::trials,
        cases::trials,
        strategies::trials,
        supported::trials,
        stages::trials,
        starting::trials,
        seam::trials,
        shapes::trials,
        streams::trials,
        sorted::trials,
        versions::trials,
        volatile::trials,
        fallback::trials,
        repins::trials,
        reuse::trials,
        cost::trials,
        pins::trials,
        handover::trials,
        joins::trials,
        band_joins::trials,
        fused::trials,
        kept::trials,
        merge_joins::trials,
        split_joins::trials,
        sorts::trials,
        windows::trials,
        writes::trials,
        expressions::trials,
        collected::trials,
        parquet::trials,
        nested::trials,
        page_index::trials,
        scans::trials,
        steered::trials,
        cache::trials,
        csv::trials,
        text_files::trials,
        tiers::trials,
        sieves::trials,
        spills::trials,
        prices::trials,
        process::trials,
        projected::trials,
        modes::trials,
        neighbours::trials,
        explain::trials,
        bad_input::trials,
        memory::trials,
        sharing::trials,
        faults::trials,
        reads::trials,
        repeatable::trials,
        size::trials,
        oracle::trials,
    ];
    modules.iter().flat_map(|trials| trials()).collect()
}
