//! The join table: a build, then a probe in which every key matches once and adds its value to a sum.
//! No case is told its keys' range, or that they are unique.

use datafusion_cuda::primitives::{DeviceVec, JoinTable, Sum};

use super::group::{SPARSE, in_parallel, random, value};
use super::{Bench, Error};

fn column(rows: usize, element: impl Fn(usize) -> u64 + Sync) -> Vec<u64> {
    let mut column = vec![0; rows];
    in_parallel(&mut column, |first, column| {
        (first..)
            .zip(column)
            .for_each(|(row, slot)| *slot = element(row));
    });
    column
}

pub fn run(bench: &Bench) -> Result<(), Error> {
    let (stream, probe_rows) = (&bench.stream, bench.options.rows);
    let dense: fn(u64) -> u64 = |number| number + 1;
    for (name, key) in [("join", SPARSE.0), ("join_dense", dense)] {
        for rows in [1000, 100_000, 1_000_000, 10_000_000, 100_000_000] {
            let (case, rows) = (format!("{name}_{rows}"), rows.min(probe_rows.max(1)));
            if !bench.wants(&case) {
                continue;
            }
            let number = |row| random(row) as usize % rows;
            let keys = DeviceVec::from_slice(stream, &column(rows, |row| key(row as u64)))?;
            let values = DeviceVec::from_slice(stream, &column(rows, value))?;
            let probes =
                DeviceVec::from_slice(stream, &column(probe_rows, |row| key(number(row) as u64)))?;
            let sum: u64 = column(probe_rows, |row| value(number(row))).iter().sum();
            let work = || JoinTable::new(stream, &keys, &values)?.reduce(stream, &probes, Sum);
            bench.time((&case, "kernel"), work, |total| {
                assert_eq!(total.to_vec(stream)?, [sum], "{case}");
                Ok(())
            })?;
        }
    }
    Ok(())
}
