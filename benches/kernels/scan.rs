use datafusion_cuda::primitives::{DeviceVec, Sum};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{Bench, Error};

pub fn random_words(len: usize) -> Vec<u64> {
    SmallRng::seed_from_u64(1).random_iter().take(len).collect()
}

pub fn run(bench: &Bench) -> Result<(), Error> {
    let cases = ["scan", "compact", "fold_runs"];
    if !cases.iter().any(|case| bench.wants(case)) {
        return Ok(());
    }
    let stream = &bench.stream;
    let values = random_words(bench.options.rows);
    let input = DeviceVec::from_slice(stream, &values)?;
    let add = |sum: u64, value: &u64| sum.wrapping_add(*value);

    if bench.wants("scan") {
        let check = |sums: DeviceVec<u64>| {
            let expected = values.iter().scan(0, |sum, value| {
                *sum = add(*sum, value);
                Some(*sum)
            });
            assert!(expected.eq(sums.to_vec(stream)?));
            Ok(())
        };
        bench.time(
            ("scan", "kernel"),
            || input.inclusive_scan(stream, Sum),
            check,
        )?;
    }
    if bench.wants("compact") {
        let flags: Vec<_> = values.iter().map(|value| (value % 2) as u8).collect();
        let keep = DeviceVec::from_slice(stream, &flags)?;
        let check = |kept: DeviceVec<u64>| {
            let expected = values.iter().filter(|value| *value % 2 == 1);
            assert!(expected.eq(&kept.to_vec(stream)?));
            Ok(())
        };
        bench.time(
            ("compact", "kernel"),
            || input.compact(stream, &keep),
            check,
        )?;
    }
    if bench.wants("fold_runs") {
        const RUN: usize = 100;
        let keys: Vec<_> = (0..values.len()).map(|row| (row / RUN) as u64).collect();
        let keys = DeviceVec::from_slice(stream, &keys)?;
        let check = |(_, sums): (_, DeviceVec<u64>)| {
            let expected = values.chunks(RUN).map(|run| run.iter().fold(0, add));
            assert!(expected.eq(sums.to_vec(stream)?));
            Ok(())
        };
        let work = || keys.reduce_by_key(stream, &input, Sum);
        bench.time(("fold_runs", "kernel"), work, check)?;
    }
    Ok(())
}
